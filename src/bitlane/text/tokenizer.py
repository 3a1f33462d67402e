"""Text to token ids, and token ids to text, from a GGUF file's own vocabulary."""

import copy
import operator
import os
import re
from collections.abc import Iterable, Mapping
from itertools import groupby
from typing import Any, Self

from bitlane.errors import BitlaneError, PromptTooLong
from bitlane.text.markers import Markers
from bitlane.text.tokens import TokenList
from bitlane.text.vocabulary import read_vocabulary

# Put inside a control token's text, this hides it. It is a lone surrogate, which no valid text holds.
BREAK = "\udb7a"

# Few texts that fit a context have more characters than this for each of its tokens.
USUAL_CHARACTERS_A_TOKEN = 6
SLICE_CHARACTERS = 2**15
TOKENS_ADDED_BY_A_CUT = 32  # at most; a cut changes only the word that it falls in


class Tokenizer:
    """Control tokens, such as <|im_end|>, print as nothing. User-defined ones print, and always match."""

    def __init__(self, metadata: Mapping[str, Any]) -> None:
        self._tokens = tokens = TokenList(metadata)
        self._markers = markers = Markers.read(tokens, metadata)
        self._vocabulary = read_vocabulary(tokens, markers.control)
        self.bos_id, self.eos_id, self.end_ids = tokens.declared("bos"), tokens.declared("eos"), markers.ends
        self._adds_bos = bool(tokens.key("add_bos_token", self._vocabulary.adds_bos))
        self._adds_bos |= "gemma4" in (tokens.key("model"), tokens.key("pre"))  # whose early files say otherwise
        self._special, silent = markers.control | markers.user_defined, markers.control - markers.reply_tags
        self._whole_token = re.compile(f"({_any_of(map(self.spelling, self._special))})")
        self._control_start = _start_of_any([*map(self.spelling, markers.control)])
        self._silent_start = _start_of_any([*map(self.spelling, silent)]) if markers.reply_tags else self._control_start
        # Ordinary tokens join these as they are met.
        self._printed = {id: self.spelling(id).encode() for id in self._special}
        self._printed |= dict.fromkeys(silent | markers.unused, b"")

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any]) -> Self:
        return cls(metadata)

    def __len__(self) -> int:
        return len(self._tokens.spellings)

    def encode(
        self, text: str, *, add_bos: bool | None = None, special: bool = True, limit: int | None = None
    ) -> list[int]:
        """The ids of `text`. Without `special`, the text of a control token stays text.

        BOS comes first if `add_bos` says so, or else the file does, and not twice if the text has its own.
        More than `limit` ids are refused, at a cost that depends on the limit and not on the text.
        """
        return self.encode_escaped(require_text(text) if special else self.escape(text), add_bos=add_bos, limit=limit)

    def escape(self, text: str, *, is_reply: bool = False) -> str:
        """Mark the control-token text in `text`, so that it stays text inside a longer prompt.

        In a reply, the tags that print were tokens when the model wrote them, and stay so.
        """
        return (self._silent_start if is_reply else self._control_start).sub(rf"\g<0>{BREAK}", require_text(text))

    def encode_escaped(self, text: str, *, add_bos: bool | None = None, limit: int | None = None) -> list[int]:
        """As `encode`, for text of which parts have been through `escape`."""
        if limit is not None and len(text) > max(SLICE_CHARACTERS, USUAL_CHARACTERS_A_TOKEN * limit):
            self._count_by_slices(text, limit)
        ids = self._ids(text)
        wants_bos = self._adds_bos if add_bos is None else add_bos
        if wants_bos and self.bos_id is not None and ids[:1] != [self.bos_id]:
            ids.insert(0, self.bos_id)
        if limit is not None and len(ids) > limit:
            raise PromptTooLong(len(ids), limit)
        return ids

    def decode(self, ids: Iterable[int]) -> str:
        """The inverse of `encode`: control tokens are spelled out, and the BOS and spaces that it adds are left out."""
        ids = self._checked(ids)
        adds_bos = self._adds_bos and self.bos_id is not None
        opens_with_bos = adds_bos and ids[:1] == [self.bos_id]
        parts: list[bytes] = []
        for is_special, run in groupby(ids[opens_with_bos:], self._special.__contains__):
            if is_special:
                parts += (self.spelling(id).encode() for id in run)
                continue
            # Ids that lack their BOS, as a reply's do, are not the start of a text, and so their space is their own.
            is_whole = bool(parts) or opens_with_bos or not adds_bos
            added = b" " if is_whole and self._vocabulary.adds_space(at_start=not parts) else b""
            parts.append(b"".join(map(self.token_bytes, run)).removeprefix(added))
        return b"".join(parts).decode(errors="replace")

    def token_bytes(self, id: int) -> bytes:
        """What the token prints, which may be part of a character. Rows past the vocabulary print nothing."""
        if (printed := self._printed.get(id)) is None:
            printed = self._printed[id] = self._vocabulary.token_bytes(id) if 0 <= id < len(self) else b""
        return printed

    def printing(self, *spellings: str) -> Self:
        """One in which these control tokens print too, for a parser that must see them."""
        if not (silent := [id for id in self._tokens.named(*spellings) if not self.token_bytes(id)]):
            return self
        other = copy.copy(self)
        other._printed = self._printed | {id: self.spelling(id).encode() for id in silent}
        return other

    def spelling(self, id: int | None) -> str:
        """The token as the vocabulary lists it; empty for None."""
        return "" if id is None else self._tokens.spellings[id]

    def split_special(self, text: str) -> list[str | int]:
        """Runs of plain text, which may be empty, and between them the ids of control and user-defined tokens."""
        parts: list[Any] = self._whole_token.split(text)
        parts[1::2] = map(self._tokens.ids.__getitem__, parts[1::2])
        return parts

    def _ids(self, text: str) -> list[int]:
        ids, parts = [], self.split_special(text)
        for index, part in enumerate(parts):
            if isinstance(part, int):
                ids.append(part)
                continue
            if index and parts[index - 1] in self._markers.strip_after:
                part = part.lstrip()
            if index + 1 < len(parts) and parts[index + 1] in self._markers.strip_before:
                part = part.rstrip()
            if part := part.replace(BREAK, ""):
                ids += self._vocabulary.encode(part, at_start=not index)
        return ids

    def _count_by_slices(self, text: str, limit: int) -> None:
        """Tokenizing a whole text takes some hundred bytes a character, so a suspect one is first counted in slices."""
        least = 0
        for start in range(0, len(text), SLICE_CHARACTERS):
            least += len(self._ids(text[start : start + SLICE_CHARACTERS])) - TOKENS_ADDED_BY_A_CUT
            if least > limit:
                raise PromptTooLong(least, limit, is_exact=False)

    @staticmethod
    def _checked(ids: Any) -> list[int]:
        try:
            checked = [*map(operator.index, ids.tolist() if hasattr(ids, "tolist") else ids)]
        except TypeError:
            checked = [-1]
        if min(checked, default=0) < 0 or isinstance(ids, str | bytes):
            raise BitlaneError(f"expected token ids, not {ids!r:.40}; give a flat list of whole numbers, 0 or more")
        return checked


def require_text(text: str) -> str:
    if not isinstance(text, str):
        raise BitlaneError(f"expected text, not {type(text).__name__}; give a str")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise BitlaneError(f"the text is not valid Unicode at character {error.start + 1}; give it as UTF-8") from error
    return text


def _any_of(tokens: Iterable[str], depth: int = 8) -> str:
    """A pattern for the longest of the tokens that fits. With no tokens it never matches.

    It is a tree of their common starts, so that a thousand tokens that open alike are not each tried in turn.
    """
    branches = []
    for _, group in groupby(sorted(filter(None, tokens)), operator.itemgetter(0)):
        alike = list(group)
        start = os.path.commonprefix(alike)  # noqa: RUF071, as these are no paths
        rests = [token[len(start) :] for token in alike]
        longest_first = "|".join(map(re.escape, sorted(filter(None, rests), key=len, reverse=True)))
        rest = _any_of(rests, depth - 1) if depth and len(rests) > 2 else longest_first
        branches.append(re.escape(start) + (f"(?:{rest}){'?' * ('' in rests)}" if rest else ""))
    return "|".join(branches) or "(?!)"


def _start_of_any(tokens: list[str]) -> re.Pattern[str]:
    """Matches the first character of each token. It opens with a set, for which a search is fast."""
    firsts = "".join({re.escape(token[0]) for token in tokens if token})
    return re.compile(f"(?s)[{firsts}](?<=(?={_any_of(tokens)}).)" if firsts else "(?!)")
