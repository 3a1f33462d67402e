import random
from pathlib import Path

import pytest
from gguf import TokenType

from bitlane.errors import BitlaneError
from bitlane.files.gguf_file import read_gguf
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
    return Tokenizer.from_metadata({f"tokenizer.ggml.{key}": value for key, value in (metadata | keys).items()})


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
