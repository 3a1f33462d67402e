import pytest
from gguf import TokenType
from gguf.vocab import bytes_to_unicode

from bitlane.text.tokenizer import Tokenizer

CONTROL = ["<s>", "<|im_start|>", "<|im_end|>", "<|eot_id|>", "<|endoftext|>", "<think>", "</think>"]


@pytest.fixture(scope="session")
def byte_level():
    """Makes the metadata of a vocabulary in which a byte's id is its value. `words` get their merges."""

    def make(words=(), **keys):
        alphabet = bytes_to_unicode()
        spelled = ["".join(alphabet[byte] for byte in word.encode()) for word in words]
        prefixes = list(dict.fromkeys(word[:end] for word in spelled for end in range(2, len(word) + 1)))
        ordinary = [alphabet[byte] for byte in range(256)] + prefixes
        special = dict.fromkeys(CONTROL, TokenType.CONTROL) | {
            "<tool é>": TokenType.USER_DEFINED,
            "[PAD]": TokenType.UNUSED,
        }
        defaults = {
            "model": "gpt2",
            "pre": "qwen2",
            "tokens": [*ordinary, *special],
            "token_type": [TokenType.NORMAL] * len(ordinary) + list(special.values()),
            "merges": [f"{prefix[:-1]} {prefix[-1]}" for prefix in prefixes],
            "bos_token_id": len(ordinary),
            "eos_token_id": len(ordinary) + CONTROL.index("<|endoftext|>"),
        }
        return {f"tokenizer.ggml.{key}": value for key, value in (defaults | keys).items() if value is not None}

    return make


@pytest.fixture(scope="session")
def tokenizer(byte_level):
    return Tokenizer.from_metadata(byte_level(["\n\n", "user", " the"]))
