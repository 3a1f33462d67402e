"""A GGUF file's vocabulary, and the two ways in which it cuts plain text into tokens."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

import tokenizers
from gguf import TokenType
from gguf.vocab import bytes_to_unicode
from tokenizers import normalizers, pre_tokenizers

from bitlane.errors import BitlaneError
from bitlane.files.pre_tokenizers import PRE_TOKENIZERS


class Vocabulary(ABC):
    """Ordinary tokens only: the tokenizer takes control and user-defined tokens out of the text first."""

    encoder: tokenizers.Tokenizer
    adds_bos: bool  # unless the file says otherwise

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self.tokens: list[str] = _array(metadata, "tokens", str)
        self.types: list[int] = [TokenType.NORMAL] * len(self.tokens)
        if "tokenizer.ggml.token_type" in metadata:
            self.types = _array(metadata, "token_type", int, len(self.tokens))
        self.ids = {token: id for id, token in enumerate(self.tokens)}

    def encode(self, text: str) -> list[int]:
        return list(self.encoder.encode(text).ids)

    @abstractmethod
    def token_bytes(self, id: int) -> bytes: ...

    def _merging(self, merges: list[Any], **options: bool) -> tokenizers.Tokenizer:
        try:
            return tokenizers.Tokenizer(tokenizers.models.BPE(self.ids, merges, **options))
        except Exception as error:  # the library raises nothing narrower
            raise damaged(f"its merges do not fit its tokens ({str(error)!r:.100})") from error


class ByteLevel(Vocabulary):
    """BPE over bytes, each spelled as a printable character, within the words that a pre-tokenizer cuts."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        name = metadata.get("tokenizer.ggml.pre")
        if not isinstance(name, str) or name not in PRE_TOKENIZERS:
            cause = "names no pre-tokenizer" if name is None else f"has the unknown pre-tokenizer {name!r}"
            raise BitlaneError(f"the model {cause}; use a file with one of {', '.join(PRE_TOKENIZERS)}")
        super().__init__(metadata)
        rules = PRE_TOKENIZERS[name]
        self.adds_bos = rules.add_bos
        self._bytes = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}
        merges = [tuple(merge.split(" ")) for merge in _array(metadata, "merges", str)]
        self.encoder = self._merging(merges, ignore_merges=rules.whole_words)
        cuts = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rules.patterns]
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self.encoder.pre_tokenizer = pre_tokenizers.Sequence([*cuts, spelling])

    def token_bytes(self, id: int) -> bytes:
        return b"".join(self._bytes.get(character) or character.encode() for character in self.tokens[id])


class SentencePiece(Vocabulary):
    """BPE over characters, best score first. A character with no token falls back to tokens like <0xE2>."""

    SPACE = "\N{LOWER ONE EIGHTH BLOCK}"
    adds_bos = True

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        super().__init__(metadata)
        scores = _array(metadata, "scores", (float, int), len(self.tokens))
        ordinary = {token: id for token, id in self.ids.items() if self.types[id] == TokenType.NORMAL}
        # The file has no merges: any two tokens that spell a third may merge, when its score comes up.
        merges = [
            (token[:cut], token[cut:])
            for token in sorted(ordinary, key=lambda token: -scores[ordinary[token]])
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in ordinary and token[cut:] in ordinary
        ]
        self._bytes = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
        self.encoder = self._merging(merges, byte_fallback=True)
        prefix = [normalizers.Prepend(" ")] if metadata.get("tokenizer.ggml.add_space_prefix", True) else []
        self.encoder.normalizer = normalizers.Sequence([*prefix, normalizers.Replace(" ", self.SPACE)])

    def token_bytes(self, id: int) -> bytes:
        token = self.tokens[id]
        return self._bytes.get(token) or token.replace(self.SPACE, " ").encode()


def read_vocabulary(metadata: Mapping[str, Any]) -> Vocabulary:
    match metadata.get("tokenizer.ggml.model", "none"):
        case "gpt2":
            return ByteLevel(metadata)
        case "llama":
            return SentencePiece(metadata)
        case "none" | "no_vocab":
            raise BitlaneError("the model has no vocabulary, so it cannot read or write text; use logits or bench")
        case other:
            raise BitlaneError(
                f"the model has the unknown tokenizer {other!r}; "
                "use one with byte-level BPE (gpt2) or SentencePiece (llama)"
            )


def damaged(cause: str) -> BitlaneError:
    return BitlaneError(f"the model's vocabulary is damaged: {cause}; download or convert the file again")


def _array(metadata: Mapping[str, Any], name: str, kind: type | tuple[type, ...], length: int = 0) -> list[Any]:
    key = f"tokenizer.ggml.{name}"
    values = metadata.get(key)
    # A GGUF array has one type, so its first item speaks for all.
    if not isinstance(values, list) or len(values) < length or (values and not isinstance(values[0], kind)):
        raise damaged(f"{key} is missing, too short or of the wrong type")
    return values[: length or None]
