"""Text to token ids, and token ids to bytes, from a GGUF file's own vocabulary."""

import re
from collections.abc import Iterable, Mapping
from typing import Any, Self

from gguf import TokenType

from bitlane.errors import BitlaneError
from bitlane.text.vocabulary import Vocabulary, damaged, read_vocabulary

# Files often name one of these as their end token, while the model ends its turn with another.
END_TOKENS = (
    *("<|endoftext|>", "<|end_of_text|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|end|>"),
    *("<end_of_turn>", "<｜end▁of▁sentence｜>"),
)
END_KEYS = ("eos", "eot", "eom", "fim_pad", "fim_rep", "fim_sep")
# Some files mark these as control tokens, but readers must see them, and chat templates look for them.
THINKING_TAGS = ("<think>", "</think>")

# Put inside a control token's text, this hides it. It is a lone surrogate, which no valid text holds.
_BREAK = "\ud800"


class Tokenizer:
    """Control tokens, such as <|im_end|>, print as nothing. User-defined ones print, and always match."""

    def __init__(self, vocabulary: Vocabulary, metadata: Mapping[str, Any]) -> None:
        self._vocabulary = vocabulary
        tokens, ids = vocabulary.tokens, vocabulary.ids
        self.bos_id = self._declared_id(metadata, "bos")
        self.eos_id = self._declared_id(metadata, "eos")
        named_ends = {ids[token] for token in END_TOKENS if token in ids}
        declared_ends = {self._declared_id(metadata, key) for key in END_KEYS}
        self.end_ids = frozenset(id for id in named_ends | declared_ends if id is not None)
        self._adds_bos = bool(metadata.get("tokenizer.ggml.add_bos_token", vocabulary.adds_bos))

        types = {id: type for id, type in enumerate(vocabulary.types) if type != TokenType.NORMAL}
        types |= {ids[tag]: TokenType.USER_DEFINED for tag in THINKING_TAGS if ids.get(tag) in types}
        types |= dict.fromkeys(named_ends, TokenType.CONTROL)
        control = {id for id, type in types.items() if type in (TokenType.CONTROL, TokenType.UNKNOWN)}
        self._user_defined = {id for id, type in types.items() if type == TokenType.USER_DEFINED}
        self._silent = control | {id for id, type in types.items() if type == TokenType.UNUSED}
        self._control_start = re.compile(f"(?s)(?={_any_of(tokens[id] for id in control)}).")
        self._whole_token = re.compile(f"({_any_of(tokens[id] for id in control | self._user_defined)})")

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        return cls(read_vocabulary(metadata), metadata)

    def __len__(self) -> int:
        return len(self._vocabulary.tokens)

    def encode(self, text: str, *, add_bos: bool | None = None, special: bool = True) -> list[int]:
        """The ids of `text`. Without `special`, the text of a control token stays text.

        BOS comes first if `add_bos` says so, or else the file does, and not twice if the text has its own.
        """
        return self.encode_escaped(require_text(text) if special else self.escape(text), add_bos=add_bos)

    def escape(self, text: str) -> str:
        """Mark the control-token text in `text`, so that it stays text inside a longer prompt."""
        return self._control_start.sub(rf"\g<0>{_BREAK}", require_text(text))

    def encode_escaped(self, text: str, *, add_bos: bool | None = None) -> list[int]:
        """As `encode`, for text of which parts have been through `escape`."""
        ids = []
        for index, part in enumerate(self._whole_token.split(text)):  # plain text and tokens alternate
            if index % 2:
                ids.append(self._vocabulary.ids[part])
            elif part:
                ids += self._vocabulary.encode(part.replace(_BREAK, ""))
        wants_bos = self._adds_bos if add_bos is None else add_bos
        if wants_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        return ids

    def token_bytes(self, id: int) -> bytes:
        """What the token prints, which may be part of a character. Rows past the vocabulary print nothing."""
        if id in self._silent or not 0 <= id < len(self):
            return b""
        return self.spelling(id).encode() if id in self._user_defined else self._vocabulary.token_bytes(id)

    def spelling(self, id: int | None) -> str:
        """The token as the vocabulary lists it; empty for None."""
        return "" if id is None else self._vocabulary.tokens[id]

    def _declared_id(self, metadata: Mapping[str, Any], role: str) -> int | None:
        id = metadata.get(f"tokenizer.ggml.{role}_token_id", -1)
        if not isinstance(id, int):
            raise damaged(f"its {role} token is {id!r:.40}, not an id")
        return id if 0 <= id < len(self) else None  # converters write -1 for none, often unsigned


def require_text(text: str) -> str:
    if not isinstance(text, str):
        raise BitlaneError(f"expected text, not {type(text).__name__}; give a str")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BitlaneError(f"the text is not valid Unicode at character {error.start + 1}; give it as UTF-8") from error
    return text


def _any_of(tokens: Iterable[str]) -> str:
    """A pattern for the longest of the tokens that fits. With no tokens it never matches."""
    return "|".join(map(re.escape, sorted(filter(None, tokens), key=len, reverse=True))) or "(?!)"
