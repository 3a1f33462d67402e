"""What each value of `tokenizer.ggml.pre` means: a GGUF file names its pre-tokenizer but does not hold it.

The patterns are spelled as the models' own tokenizer.json files spell them, so conversion can look them up.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each in turn cuts the text into words
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    add_bos: bool = False  # unless the file says otherwise
    dropped: str = ""  # a pattern for what is taken out of the text first


DIGIT = r"\p{N}"
GPT2_WORD = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_DIGITS, _THREE_DIGITS, _THREE_ASCII_DIGITS = r"\p{N}+", r"\p{N}{1,3}", "[0-9][0-9][0-9]"
_THOUSANDS = r"\p{N}{1,3}(?=(?:\p{N}{3})*(?!\p{N}))"
_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SIGNS = r" ?[^\s\p{L}\p{N}]+[\r\n]*"
_SIGNS_AND_SLASHES = r" ?[^\s\p{L}\p{N}]+[\r\n/]*"
_SYMBOLS = r" ?[\p{P}\p{S}]+[\r\n]*"
_BLANKS = r"\s+(?!\S)|\s+"
_SPACES = r"\s*[\r\n]+|" + _BLANKS
_SPACES_TO_ONE_BREAK = r"\s*[\r\n]|" + _BLANKS
_SPACES_IN_POWERS_OF_TWO = (
    r"\s*[\r\n]+|" + "".join(rf"\s{{{2**power}}}(?!\S)|" for power in range(9, 1, -1)) + r"\s{1,2}(?!\S)|\s{1}"
)
_UPPER, _LOWER = r"\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}", r"\p{Ll}\p{Lm}\p{Lo}\p{M}"

_HAN_AND_KANA = "[\u4e00-\u9fa5\u3040-\u309f\u30a0-\u30ff]+"
_HAN_AND_HANGUL = "[\u4e00-\u9fa5\u0800-\u4e00\uac00-\ud7ff]+"
_YOUTU_SCRIPTS = (
    "[\uac00-\ud7a3\u3131-\u318e]+|[\uff01\u2026\u201c\u201d\u2018\u2019\u2014\uff1a\uff1b\uff0c\u3001-\u303f\ufe30-\ufe4f]+|"
    "[\u3105-\u312f]+|" + _HAN_AND_KANA
)
_ASIAN_SCRIPTS = (
    "[\u4e00-\u9fff\u3400-\u4dbf\u8c48-\ufaff\u3040-\u309f\u30a0-\u30ff\uff65-\uff9f\u2f00-\u2fdf"
    "\u0e40-\u0e7f\u0e80-\u0eff\u1780-\u17ff\u1000-\u109f\uaa60-\uaa7f\ua9e0-\ua9ff\uac00-\ud7af\u1100-\u11ff]+"
)
# Those with a case, but for small Armenian and Georgian ones, those of mathematics, and Unicode's later additions.
_CASED_LETTERS = (
    r"[\p{Lu}\p{Ll}\p{Lt}&&[^\x{560}-\x{588}\x{10c7}-\x{10ff}\x{1c80}-\x{1c8a}\x{2d00}-\x{2d2d}\x{a790}-\x{a7ff}"
    r"\x{ab30}-\x{ab68}\x{10570}-\x{105bc}\x{10d50}-\x{10d85}\x{16e40}-\x{1dfff}]]"
)
_BLOOM_WORD = " ?[^(\\s|.,!?\u2026\u3002\uff0c\u3001\u0964\u06d4\u060c)]+"


def _word(letters: str = r"\p{L}+", digits: str = DIGIT, signs: str = _SIGNS, spaces: str = _SPACES) -> str:
    """GPT-4's pattern, which most later ones vary."""
    return f"{_CONTRACTION}|{_LEAD}{letters}|{digits}|{signs}|{spaces}"


def _cased_word(*others: str, ending: str = f"{_CONTRACTION}?", only: str = "") -> str:
    """GPT-4o's, in which a capital starts a word."""
    upper, lower = f"[{_UPPER}{only}]", f"[{_LOWER}{only}]"
    return "|".join((f"{_LEAD}{upper}*{lower}+{ending}", f"{_LEAD}{upper}+{lower}*{ending}", *others, _SPACES))


def _deepseek_word(symbols: str = _SYMBOLS, spaces: str = _SPACES) -> str:
    sign_and_letters = r"""[!"#$%&'()*+,\-./:;<=>?@\[\\\]^_`{|}~][A-Za-z]+"""
    return "|".join((sign_and_letters, r"[^\r\n\p{L}\p{P}\p{S}]?[\p{L}\p{M}]+", symbols, spaces))


_LLAMA3_WORD = _word(digits=_THREE_DIGITS)
_GPT4O_WORD = _cased_word(_THREE_DIGITS, _SIGNS_AND_SLASHES)
_TEKKEN_WORD = _cased_word(DIGIT, _SIGNS_AND_SLASHES, ending="")

# Each row has all the names of one pre-tokenizer. Conversion writes the first.
_ROWS = {
    "gpt-2 olmo mpt phi-2 jais trillion granite-docling exaone4 gigachat a.x-4.0 mellum modern-bert roberta-bpe "
    "jina-es jina-de jina-v1-en jina-v2-es jina-v2-de jina-v2-code": PreTokenizer((GPT2_WORD,)),
    "smollm starcoder refact command-r codeshell exaone minerva-7b mellum2": PreTokenizer((DIGIT, GPT2_WORD)),
    "default": PreTokenizer((r"[\p{P}$+<=>^~|]+", GPT2_WORD, _DIGITS, _THREE_ASCII_DIGITS)),
    "falcon": PreTokenizer((r"[\p{P}$+<=>^~|`]+", GPT2_WORD, _THREE_ASCII_DIGITS)),
    "chameleon": PreTokenizer(
        ("<sentinel:[0-9]+>", "IMGIMG[A-I]{1,4}Z", r"[\t\n]|    |  ", DIGIT, r"[\p{P}!-/:-@\[-`{-~]", GPT2_WORD),
        add_bos=True,
    ),
    "qwen2 deepseek-r1-qwen kormo f2llmv2 domyn-edge stablelm2 megrez hunyuan solar-open grok-2": PreTokenizer(
        (_word(),)
    ),
    "qwen35": PreTokenizer((_word(r"[\p{L}\p{M}]+", signs=r" ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*"),)),
    "llama-bpe llama3 llama-v3 lfm2 falcon3 falcon-h1 midm-2.0 jina-v5-nano": PreTokenizer(
        (_LLAMA3_WORD,), whole_words=True, add_bos=True
    ),
    "smaug-bpe dbrx chatglm-bpe": PreTokenizer((_LLAMA3_WORD,)),
    "glm4 glm5": PreTokenizer((_LLAMA3_WORD,), whole_words=True),
    "minicpm5": PreTokenizer((_THREE_DIGITS, _word(digits=_DIGITS)), whole_words=True),
    "jais-2": PreTokenizer((_word(digits=_THREE_DIGITS, spaces=_SPACES_IN_POWERS_OF_TWO),)),
    "k2-horizon": PreTokenizer((_word("(?:\\p{L}|\\p{M}|\u200c|\u200d)+", _THREE_DIGITS),)),
    "bailingmoe bailingmoe2 llada-moe": PreTokenizer((_word(spaces=_SPACES_TO_ONE_BREAK),)),
    "seed-coder": PreTokenizer((_word(signs=r" ?[^\s\p{L}\p{N}\r\n]+"),)),
    "laguna": PreTokenizer((r"[^\n]+|[\n]+", _word())),
    "ufakzeka": PreTokenizer((_word().removeprefix(f"{_CONTRACTION}|"),)),
    "exaone-moe": PreTokenizer(
        (_word(r"(?:\p{L}\p{M}*(?: \p{L}\p{M}*)*)+", DIGIT, r" ?[^\s\p{L}\p{N}]+[\r\n/]?", _SPACES_TO_ONE_BREAK),)
    ),
    "tekken pixtral": PreTokenizer((_TEKKEN_WORD,), whole_words=True, add_bos=True),
    "tekken-num3": PreTokenizer(
        (_cased_word(_THOUSANDS, r"\p{N}{1,2}", _SIGNS_AND_SLASHES, ending=""),), whole_words=True, add_bos=True
    ),
    "nemotron-3.5-embed": PreTokenizer((_TEKKEN_WORD,), whole_words=True, add_bos=True, dropped="(?<=[\\[<])\u200c"),
    "gpt-4o llama4 kanana2 talkie minimax-m2": PreTokenizer((_GPT4O_WORD,)),
    "inkling2 granite-embed-multi-97m": PreTokenizer((_GPT4O_WORD,), whole_words=True),
    "tiny_aya cohere2moe": PreTokenizer((r"\d{1,3}(?=(?:\d{3})*\b)", _GPT4O_WORD)),
    "kimi-k2": PreTokenizer((r"[\p{Han}]+|" + _cased_word(_THREE_DIGITS, _SIGNS, only=r"&&[^\p{Han}]"),)),
    "youtu": PreTokenizer((_YOUTU_SCRIPTS, _cased_word(DIGIT, _SIGNS_AND_SLASHES)), whole_words=True),
    "flint": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _cased_word(_SYMBOLS))),
    "deepseek-llm": PreTokenizer(
        (
            r"[\r\n]",
            rf"\s?{_CASED_LETTERS}+",
            "\\s?[!-/:-~\uff01-\uff0f\uff1a-\uff5e\u2018-\u201f\u3000-\u3002]+",
            r"\s+$",
            _HAN_AND_HANGUL,
            _DIGITS,
        )
    ),
    "deepseek-coder": PreTokenizer((r"[\r\n]", r"\s?\p{L}+", r"\s?\p{P}+", _HAN_AND_HANGUL, DIGIT)),
    "deepseek-v3 hunyuan-dense joyai-llm hy_v4": PreTokenizer((_THREE_DIGITS, _HAN_AND_KANA, _deepseek_word())),
    "spark2_5": PreTokenizer(
        (_THREE_DIGITS, _HAN_AND_KANA, _deepseek_word(r" ?[\p{P}\p{S}]+", rf"[\r\n]|{_BLANKS}"), DIGIT)
    ),
    "afmoe": PreTokenizer((_THOUSANDS, _ASIAN_SCRIPTS, _deepseek_word())),
    "bloom poro-chat gpt3-finnish": PreTokenizer((_BLOOM_WORD,)),
    "viking": PreTokenizer((_BLOOM_WORD, DIGIT)),
    "superbpe": PreTokenizer((_DIGITS, r"(?=(\d{3})+(?!\d))")),
    "zonos3": PreTokenizer((r"\p{N}{1,3}| ?[^\s\p{L}\p{N}]{2,}[\r\n/]*| +(?!\S)",)),
}
PRE_TOKENIZERS = {name: rules for names, rules in _ROWS.items() for name in names.split()}

# These are not byte-level: they merge characters, as SentencePiece does, but by a list of merges.
CHARACTER_LEVEL = ("gemma4", "granite-embed-multi-311m", "sarvam-moe", "domyn-small")
