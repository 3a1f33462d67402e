"""The two ways in which a vocabulary cuts plain text into tokens."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from contextlib import suppress
from typing import Any

import tokenizers
from gguf import TokenType
from gguf.vocab import bytes_to_unicode
from tokenizers import normalizers, pre_tokenizers

from bitlane.errors import BitlaneError
from bitlane.files.pre_tokenizers import CHARACTER_LEVEL, PRE_TOKENIZERS
from bitlane.text.tokens import TokenList, damaged

_NO_TOKEN = "\0no token\0"  # stands for a character that the library would otherwise drop


class Vocabulary(ABC):
    """Ordinary tokens only: the tokenizer takes control and user-defined tokens out of the text first."""

    encoder: tokenizers.Tokenizer
    adds_bos: bool  # unless the file says otherwise

    def __init__(self, tokens: TokenList, control: Collection[int]) -> None:
        self.tokens, self._control = tokens, {tokens.spellings[id] for id in control}
        self._normalizers: list[Any] = [normalizers.NFC()] if tokens.key("normalizer.nfc") else []
        self._no_token = len(tokens.spellings)
        self._unknown_id: int | None = None

    def encode(self, text: str, *, at_start: bool) -> list[int]:
        """The ids of the text between two special tokens, or `at_start` before the first."""
        encoding = self.encoder.encode(text)
        ids: list[int] = encoding.ids
        if self._no_token not in ids:
            return ids
        if self._unknown_id is not None:
            return [self._unknown_id if id == self._no_token else id for id in ids]
        character = text[encoding.offsets[ids.index(self._no_token)][0]]
        raise BitlaneError(f"the model has no token for the character {character!a}; take it out of the text")

    def adds_space(self, *, at_start: bool) -> bool:
        """Whether `encode` puts a space before its text."""
        return False

    @abstractmethod
    def token_bytes(self, id: int) -> bytes: ...

    def _merging(self, merges: list[Any], **options: bool) -> tokenizers.Tokenizer:
        """No merge may build a control token, or a user's text could."""
        ids = self.tokens.ids | {_NO_TOKEN: self._no_token}
        for token in self._control:
            del ids[token]

        def build(merges: list[Any]) -> tokenizers.Tokenizer:
            return tokenizers.Tokenizer(tokenizers.models.BPE(ids, merges, unk_token=_NO_TOKEN, **options))

        with suppress(Exception):  # few files have such merges, and sifting a large list takes a tenth of a second
            return build(merges)
        try:
            return build([merge for merge in merges if self._control.isdisjoint((*merge, "".join(merge)))])
        except Exception as error:  # the library raises nothing narrower
            raise damaged(f"its merges do not fit its tokens ({str(error)!r:.100})") from error

    def _listed_merges(self) -> list[tuple[str, ...]]:
        return [tuple(merge.split(" ")) for merge in self.tokens.array("merges", str)]


class ByteLevel(Vocabulary):
    """BPE over bytes, each spelled as a printable character, within the words that a pre-tokenizer cuts."""

    def __init__(self, tokens: TokenList, control: Collection[int]) -> None:
        name = tokens.key("pre")
        if not isinstance(name, str) or name not in PRE_TOKENIZERS:
            cause = "names no pre-tokenizer" if name is None else f"has the unknown pre-tokenizer {name!r:.40}"
            raise BitlaneError(f"the model {cause}, so its words cannot be cut; get a newer file, or a newer Bitlane")
        super().__init__(tokens, control)
        rules = PRE_TOKENIZERS[name]
        self.adds_bos = rules.add_bos
        self._bytes = {character: bytes([byte]) for byte, character in bytes_to_unicode().items()}
        self.encoder = self._merging(self._listed_merges(), ignore_merges=rules.whole_words)
        if rules.dropped:
            self._normalizers.append(normalizers.Replace(tokenizers.Regex(rules.dropped), ""))
        self.encoder.normalizer = normalizers.Sequence(self._normalizers)
        cuts = [pre_tokenizers.Split(tokenizers.Regex(pattern), "isolated") for pattern in rules.patterns]
        spelling = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
        self.encoder.pre_tokenizer = pre_tokenizers.Sequence([*cuts, spelling])

    def token_bytes(self, id: int) -> bytes:
        return b"".join(self._bytes.get(character) or character.encode() for character in self.tokens.spellings[id])


class SentencePiece(Vocabulary):
    """BPE over characters. One with no token falls back to tokens like <0xE2>, or else to <unk>."""

    SPACE = "\N{LOWER ONE EIGHTH BLOCK}"

    def __init__(self, tokens: TokenList, control: Collection[int]) -> None:
        super().__init__(tokens, control)
        is_scored = tokens.key("model") == "llama"
        self.adds_bos = is_scored
        # The key of transformers' Metaspace, which adds no space to a text that has one.
        self._scheme = tokens.key("metaspace.prepend_scheme")
        if self._scheme not in (None, "always", "first", "never"):
            raise damaged(f"its metaspace.prepend_scheme is {self._scheme!r:.40}")
        self._adds_space = bool(tokens.key("add_space_prefix", is_scored))
        if (unknown := tokens.declared("unknown")) is not None and tokens.spellings[unknown].lower() == "<unk>":
            self._unknown_id = unknown
        self._bytes = {f"<0x{byte:02X}>": bytes([byte]) for byte in range(256)}
        self.encoder = self._merging(self._scored_merges() if is_scored else self._listed_merges(), byte_fallback=True)
        self.encoder.normalizer = normalizers.Sequence([*self._normalizers, normalizers.Replace(" ", self.SPACE)])

    def encode(self, text: str, *, at_start: bool) -> list[int]:
        spaced = self.adds_space(at_start=at_start) and not (self._scheme and text.startswith((" ", self.SPACE)))
        return super().encode(" " * spaced + text, at_start=at_start)

    def adds_space(self, *, at_start: bool) -> bool:
        return {None: self._adds_space, "always": True, "first": at_start, "never": False}[self._scheme]

    def token_bytes(self, id: int) -> bytes:
        token = self.tokens.spellings[id]
        return self._bytes.get(token) or token.replace(self.SPACE, " ").encode()

    def _scored_merges(self) -> list[tuple[str, str]]:
        """The file has no merges: any two tokens that spell a third may merge, best score first."""
        tokens = self.tokens
        scores = tokens.array("scores", (float, int), len(tokens.spellings))
        ordinary = {token: id for token, id in tokens.ids.items() if tokens.types[id] == TokenType.NORMAL}
        return [
            (token[:cut], token[cut:])
            for token in sorted(ordinary, key=lambda token: -scores[ordinary[token]])
            for cut in range(len(token) - 1, 0, -1)
            if token[:cut] in ordinary and token[cut:] in ordinary
        ]


def read_vocabulary(tokens: TokenList, control: Collection[int]) -> Vocabulary:
    match tokens.key("model"):
        case "gpt2" if tokens.key("pre") not in CHARACTER_LEVEL:
            return ByteLevel(tokens, control)
        case "llama" | "gemma4" | "gpt2":
            return SentencePiece(tokens, control)
        case other:
            raise BitlaneError(
                f"the model has the unknown tokenizer {other!r:.40}; "
                "use one with byte-level BPE (gpt2) or SentencePiece (llama)"
            )
