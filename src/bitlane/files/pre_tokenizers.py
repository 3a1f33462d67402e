"""What each value of `tokenizer.ggml.pre` means: a GGUF file names its pre-tokenizer but does not hold it.

The patterns are spelled as the models' own tokenizer.json files spell them, so conversion can look them up.
"""

from dataclasses import dataclass


@dataclass(frozen=True)
class PreTokenizer:
    patterns: tuple[str, ...]  # each in turn cuts the text into words
    whole_words: bool = False  # a word that is in the vocabulary is one token, whatever the merges say
    add_bos: bool = False  # unless the file says otherwise


DIGIT = r"\p{N}"
GPT2_WORD = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"

_CONTRACTION = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"

_LLAMA3_WORD = _CONTRACTION + "|" + _LEAD + r"\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN2_WORD = _CONTRACTION + "|" + _LEAD + r"\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|" + _SPACES
_QWEN35_WORD = _CONTRACTION + "|" + _LEAD + r"[\p{L}\p{M}]+|\p{N}| ?[^\s\p{L}\p{M}\p{N}]+[\r\n]*|" + _SPACES
_TEKKEN_WORD = f"{_LEAD}{_UPPER}*{_LOWER}+|{_LEAD}{_UPPER}+{_LOWER}*|" + r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|" + _SPACES

PRE_TOKENIZERS = {
    **dict.fromkeys(("gpt-2", "olmo", "mpt"), PreTokenizer((GPT2_WORD,))),
    **dict.fromkeys(("smollm", "starcoder", "refact"), PreTokenizer((DIGIT, GPT2_WORD))),
    **dict.fromkeys(("qwen2", "deepseek-r1-qwen"), PreTokenizer((_QWEN2_WORD,))),
    **dict.fromkeys(
        ("llama-bpe", "llama3", "llama-v3", "lfm2", "falcon3"),
        PreTokenizer((_LLAMA3_WORD,), whole_words=True, add_bos=True),
    ),
    "qwen35": PreTokenizer((_QWEN35_WORD,)),
    "smaug-bpe": PreTokenizer((_LLAMA3_WORD,)),
    "tekken": PreTokenizer((_TEKKEN_WORD,), whole_words=True, add_bos=True),
}
