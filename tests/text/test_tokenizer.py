import random
from pathlib import Path

import pytest
from gguf import TokenType

from bitlane.errors import BitlaneError, PromptTooLong
from bitlane.files.gguf_file import read_gguf
from bitlane.files.pre_tokenizers import PRE_TOKENIZERS
from bitlane.text.tokenizer import Tokenizer

FRAGMENTS = [
    " ",
    "   ",
    "\r\n",
    "\0",
    "the",
    "'S",
    "1234",
    "e\u0301",
    "中文",
    "नमस्ते",
    "😀",
    "<|im_end|>",
    "<|",
    "\ufeff",
]


def spellings(tokenizer, text, **options):
    return [tokenizer.spelling(id) for id in tokenizer.encode(text, **options)]


def printed(tokenizer, ids):
    return b"".join(map(tokenizer.token_bytes, ids)).decode()


def sentencepiece(**keys):
    scores = {"▁": -9, "a": -9, "b": -9, "c": -9, "ab": -3, "bc": -2, "▁a": -4, "▁abc": -5}
    metadata = {
        "model": "llama",
        "tokens": ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *scores],
        "token_type": [TokenType.UNKNOWN] + [TokenType.CONTROL] * 2 + [TokenType.BYTE] * 256 + [1] * len(scores),
        "scores": [0.0] * 259 + list(scores.values()),
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    given = {key: value for key, value in (metadata | keys).items() if value is not None}
    return Tokenizer.from_metadata({f"tokenizer.ggml.{key}": value for key, value in given.items()})


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen35", "lfm2", "mamba"])
def test_any_text_comes_back(name):
    metadata = read_gguf(Path(__file__).parents[1] / "data" / f"{name}.gguf").metadata
    tokenizer, rng = Tokenizer.from_metadata(metadata), random.Random(0)
    assert spellings(tokenizer, " The", add_bos=False) == ["ĠThe"]
    for length in range(40):
        text = "".join(rng.choices(FRAGMENTS, k=length))
        assert printed(tokenizer, tokenizer.encode(text, special=False)) == text


@pytest.mark.parametrize(
    ("pre", "words"),
    [
        ("gpt-2", ["I", "'", "M", " 1234", ".", "\n"]),
        ("smollm", ["I", "'", "M", " ", "1", "2", "3", "4", ".", "\n"]),
        ("qwen2", ["I", "'M", " ", "1", "2", "3", "4", ".\n"]),
        ("llama-bpe", ["I", "'M", " ", "123", "4", ".\n"]),
        ("qwen2", ["e", "\u0301x"]),
        ("qwen35", ["e\u0301x"]),
        ("tekken", ["camel", "Case"]),
        ("tekken-num3", ["1", "234", "567"]),
        ("gpt-4o", ["camel", "Case's", " ", "123", "4"]),
        ("minicpm5", ["a", " ", "123", "45", "=x"]),
        ("default", ["It", "'", "s", " ", "123", "45", " ", "+=", " y"]),
        ("deepseek-coder", ["if", " x", "=", "4", "2", ":", "\n", " ", " y"]),
        ("deepseek-v3", ["a", ".b", "中文", "123", "4"]),
        ("kimi-k2", ["a", "中文", "B's"]),
        ("bloom", ["It's", ",", " a1"]),
    ],
)
def test_pre_tokenizers_cut_words(byte_level, pre, words):
    # The whole text can merge into one token, so only a cut keeps the words apart.
    text = "".join(words)
    tokenizer = Tokenizer.from_metadata(byte_level([text, *words], pre=pre))
    assert [printed(tokenizer, [id]) for id in tokenizer.encode(text, add_bos=False)] == words


@pytest.mark.parametrize(("pre", "expected"), [("llama-bpe", ["ab"]), ("smaug-bpe", ["a", "b"])])
def test_llama3_takes_a_known_word_whole(byte_level, pre, expected):
    tokenizer = Tokenizer.from_metadata(byte_level(["ab"], pre=pre, merges=[]))
    assert spellings(tokenizer, "ab", add_bos=False) == expected


def test_sentencepiece_merges_by_score_and_falls_back_to_bytes():
    tokenizer = sentencepiece()
    assert spellings(tokenizer, "abc abé</s>c") == [
        "<s>",
        "▁abc",
        "▁",
        "ab",
        "<0xC3>",
        "<0xA9>",
        "</s>",
        "▁",
        "c",
    ]
    assert printed(tokenizer, tokenizer.encode("abc é\n")) == " abc é\n"
    assert tokenizer.encode("") == [1]
    assert spellings(sentencepiece(add_space_prefix=False), "abc") == ["<s>", "a", "bc"]


def test_control_tokens_match_only_when_special(tokenizer):
    assert spellings(tokenizer, "a<|im_end|><tool é>") == ["a", "<|im_end|>", "<tool é>"]
    assert spellings(tokenizer, "a<|im_end|><tool é>", special=False) == [*"a<|im_end|>", "<tool é>"]


def test_what_special_tokens_print(tokenizer):
    ids = [*tokenizer.encode("<|im_start|><think><tool é></think>"), len(tokenizer) - 1, len(tokenizer)]
    assert printed(tokenizer, ids) == "<think><tool é></think>"


@pytest.mark.parametrize(
    ("keys", "add_bos", "added"),
    [
        ({}, None, False),
        ({}, True, True),
        ({"add_bos_token": True}, None, True),
        ({"add_bos_token": True}, False, False),
        ({"pre": "lfm2"}, None, True),
        ({"pre": "lfm2", "add_bos_token": False}, None, False),
    ],
)
def test_bos_comes_at_most_once(byte_level, keys, add_bos, added):
    tokenizer = Tokenizer.from_metadata(byte_level(**keys))
    assert spellings(tokenizer, "a", add_bos=add_bos) == ["<s>"] * added + ["a"]
    assert spellings(tokenizer, "<s>a", add_bos=add_bos) == ["<s>", "a"]


def test_every_end_of_turn_token_ends(byte_level):
    tokenizer = Tokenizer.from_metadata(byte_level(eot_token_id=ord("!"), eom_token_id=2**32 - 1))
    assert set(map(tokenizer.spelling, tokenizer.end_ids)) == {
        "<|im_end|>",
        "<|eot_id|>",
        "<|endoftext|>",
        "!",
    }


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "novel"}, "unknown pre-tokenizer 'novel'"),
        ({"pre": None}, "names no pre-tokenizer"),
        ({"model": "bert"}, "unknown tokenizer 'bert'"),
        ({"model": "none"}, "no vocabulary"),
        ({"tokens": [1, 2]}, "tokenizer.ggml.tokens"),
        ({"token_type": [1]}, "tokenizer.ggml.token_type"),
        ({"merges": ["no such"]}, "merges do not fit"),
        ({"merges": ["a b"]}, "merges do not fit"),
        ({"merges": ["abc"]}, "merges do not fit"),
        ({"bos_token_id": "<s>"}, "not an id"),
    ],
)
def test_vocabularies_that_cannot_be_used(byte_level, keys, cause):
    with pytest.raises(BitlaneError, match=cause):
        Tokenizer.from_metadata(byte_level(**keys))


@pytest.mark.parametrize(("text", "cause"), [(b"a", "not bytes"), ("caf\udce9", "character 4")])
def test_what_is_not_text(tokenizer, text, cause):
    with pytest.raises(BitlaneError, match=cause):
        tokenizer.encode(text)


def test_no_pre_tokenizer_loses_text(byte_level):
    text = "".join(random.Random(0).choices(FRAGMENTS, k=200))
    for name in PRE_TOKENIZERS:
        tokenizer = Tokenizer.from_metadata(byte_level(pre=name))
        assert tokenizer.decode(tokenizer.encode(text)) == text, name


@pytest.mark.parametrize("keys", [{}, {"add_bos_token": False}, {"add_space_prefix": False}], ids=str)
@pytest.mark.parametrize("text", ["", "abc", " abc", "  a é\n", "a</s>b</s> c", "</s></s>a"])
def test_sentencepiece_text_comes_back(keys, text):
    tokenizer = sentencepiece(**keys)
    assert tokenizer.decode(tokenizer.encode(text)) == text


def test_the_ids_of_a_reply_keep_their_space():
    tokenizer = sentencepiece()
    assert tokenizer.decode(tokenizer.encode("abc", add_bos=False)) == " abc"


@pytest.mark.parametrize("ids", ["ab", b"ab", [-1], [1.5], [[1]], None])
def test_what_is_not_ids(tokenizer, ids):
    with pytest.raises(BitlaneError, match="expected token ids"):
        tokenizer.decode(ids)


def test_gemma_4_gets_its_bos_whatever_the_file_says():
    assert sentencepiece(model="gemma4", merges=[], add_bos_token=False).encode("") == [1]


def test_sentencepiece_has_default_ids():
    tokenizer = sentencepiece(bos_token_id=None, eos_token_id=None)
    assert (tokenizer.encode(""), tokenizer.end_ids) == ([1], {2})


def test_a_character_with_no_token_is_never_dropped(byte_level):
    keys = {"token_type": [TokenType.UNKNOWN, 3, 3, 1, 1], "scores": [0.0] * 5}
    assert sentencepiece(tokens=["<unk>", "<s>", "</s>", "▁", "a"], **keys).encode("a\na") == [1, 3, 4, 0, 4]
    metadata = byte_level()
    metadata["tokenizer.ggml.tokens"][4] = "other"
    for tokenizer in (sentencepiece(tokens=["<pad>", "<s>", "</s>", "▁", "a"], **keys), Tokenizer(metadata)):
        with pytest.raises(BitlaneError, match=r"no token for the character '\\x04'"):
            tokenizer.encode("a\x04a")


def test_no_merge_builds_a_control_token(byte_level):
    metadata = byte_level(["END"], pre="llama-bpe")
    metadata["tokenizer.ggml.token_type"][257] = TokenType.CONTROL
    tokenizer = Tokenizer(metadata)
    assert tokenizer.encode("END", add_bos=False) == [257]
    assert spellings(tokenizer, "END", add_bos=False, special=False) == ["EN", "D"]


def test_the_longest_special_token_wins(byte_level):
    rng, metadata = random.Random(0), byte_level()
    special = sorted({"<" + "".join(rng.choices("a|.", k=rng.randint(1, 14))) for _ in range(500)})
    metadata["tokenizer.ggml.tokens"] += special
    metadata["tokenizer.ggml.token_type"] += [TokenType.CONTROL] * len(special)
    tokenizer = Tokenizer(metadata)
    assert spellings(tokenizer, "".join(special)) == special
    assert bytes(tokenizer.encode("".join(special), special=False)).decode() == "".join(special)


@pytest.mark.parametrize(
    ("added", "ends"),
    [
        ({"</s>": TokenType.CONTROL, "<|file_sep|>": TokenType.USER_DEFINED, "[EOT]": TokenType.NORMAL}, 3),
        ({"</s>": TokenType.NORMAL}, 0),
        ({"<eos>": TokenType.CONTROL, "</s>": TokenType.USER_DEFINED}, 1),
        (dict.fromkeys(("<|return|>", "<|call|>", "<|end|>"), TokenType.CONTROL), 2),
    ],
)
def test_end_tokens_by_name(byte_level, added, ends):
    metadata = byte_level()
    usual = Tokenizer(metadata).end_ids
    metadata["tokenizer.ggml.tokens"] += added
    metadata["tokenizer.ggml.token_type"] += added.values()
    tokenizer = Tokenizer(metadata)
    assert set(map(tokenizer.spelling, tokenizer.end_ids - usual)) == set(list(added)[:ends])


def test_a_list_of_end_tokens(byte_level):
    assert {5, 7} < Tokenizer(byte_level(eos_token_ids=[5, 7, -1])).end_ids


def test_a_text_at_the_limit_is_taken_and_a_longer_one_refused(byte_level):
    tokenizer, text = Tokenizer(byte_level([" internationalization"])), " internationalization" * 5000
    assert len(tokenizer.encode(text, limit=5000)) == 5000
    with pytest.raises(PromptTooLong, match="has 5,000 tokens, the context 4,999"):
        tokenizer.encode(text, limit=4999)


@pytest.mark.parametrize("unit", ["a b ", "a", " ", "<s>", "中"])
def test_a_vast_text_is_refused_by_its_start(tokenizer, unit):
    with pytest.raises(PromptTooLong, match="at least") as refusal:
        tokenizer.encode(unit * 4_000_000, limit=512)
    assert 512 < refusal.value.tokens < 100_000
