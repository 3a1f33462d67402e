"""The batch: which rows of a step belong to which sequence, and where that sequence keeps its past.

It is one int32 tensor, which kernels/common/batch.h reads:

- for each row its token, then for each its position, the start of its page table, and its checkpoint;
- for each span its first row, count of rows, position, state to read, state to write, and the start of its page table;
- the page tables, end to end.

Layers with a sliding window have pages of their own. For them the first two parts come again, ahead of the tables, and
point to further ones. So what follows the first two parts is a batch too.

Rows that no span has are padding, at position -1. They change no cache and no state, and their results mean nothing.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from bitlane.ops.family import Family
from bitlane.tensor import Array, Tensor, ceil_div

PAGE = 64  # tokens. A cache is (pages, heads, PAGE, head size).
FRESH = 0  # the state slot that stays zero
ROW_WORDS, SPAN_WORDS = 4, 6


class Span(NamedTuple):
    """Neighbouring rows of one sequence. One that starts within a page also ends in it, if it is of a prompt."""

    position: int
    length: int
    pages: Sequence[int]  # of the sequence, at least as far as these rows
    source: int = FRESH  # the slot of the state before these rows
    target: int = FRESH  # and of the one after them, which may be the same
    # (rows, slot): the state after so many whole pages of a prompt's span is written there too.
    checkpoints: Sequence[tuple[int, int]] = ()
    window_pages: Sequence[int] = ()  # as `pages`, for the layers with a sliding window


@dataclass(frozen=True, slots=True)
class Batch:
    words: Tensor
    rows: int
    spans: int  # at most; the unused ones come last, and have no rows
    family: Family
    has_windows: bool = False

    @staticmethod
    def size(rows: int, spans: int, pages: int) -> int:
        """In words, with `pages` in all the page tables."""
        return ROW_WORDS * rows + SPAN_WORDS * spans + pages

    @property
    def tokens(self) -> Tensor:
        return self.words[: self.rows]

    @property
    def sources(self) -> Tensor:
        first = ROW_WORDS * self.rows
        return self.words[first : first + SPAN_WORDS * self.spans].reshape(self.spans, SPAN_WORDS)[:, 3]

    @property
    def windowed(self) -> "Batch":
        """As the layers with a sliding window take it."""
        assert self.has_windows
        return Batch(self.words[self.size(self.rows, self.spans, 0) :], self.rows, self.spans, self.family)

    @property
    def argument(self) -> tuple[Tensor, int, int]:
        """As every kernel takes it."""
        return self.words, self.rows, self.spans

    def most_pieces(self, size: int, per_row: int = 1) -> int:
        """Of work that has `per_row` items a row, when each span's is cut into pieces of `size` items."""
        return ceil_div(self.rows * per_row, size) + self.spans - 1

    def encode(self, tokens: Sequence[int], spans: Sequence[Span]) -> list[int]:
        pages: list[int] = []
        if not self.has_windows:
            return self._header(tokens, spans, pages, 0) + pages
        second = self._header(tokens, [span._replace(pages=span.window_pages) for span in spans], pages, 0)
        return self._header(tokens, spans, pages, len(second)) + second + pages

    def _header(self, tokens: Sequence[int], spans: Sequence[Span], pages: list[int], gap: int) -> list[int]:
        """It adds its tables to `pages`, which will start `gap` words after it."""
        rows = self.rows
        positions: list[int] = []
        tables: list[int] = []
        records: list[int] = []
        checkpoints, table, latest_pages = [FRESH] * rows, 0, None
        for position, length, own_pages, source, target, own_checkpoints, _ in spans:
            if own_pages is not latest_pages:  # neighbours may be of one sequence
                table, latest_pages = gap + len(pages), own_pages
                pages += own_pages
            first = len(positions)
            records += first, length, position, source, target, table
            positions += range(position, position + length)
            tables += [table] * length
            for count, slot in own_checkpoints:
                checkpoints[first + count - 1] = slot
        padding = rows - len(positions)
        records += [0] * (SPAN_WORDS * self.spans - len(records))
        per_row = *tokens, *[0] * padding, *positions, *[-1] * padding, *tables, *[0] * padding, *checkpoints
        return [*per_row, *records]

    def shorten(self, words: list[int], lengths: Sequence[int]) -> None:
        """Gives the first spans of an encoded batch these lengths, and drops the others. No row moves."""
        first = ROW_WORDS * self.rows
        words[first + 1 : first + SPAN_WORDS * self.spans : SPAN_WORDS] = *lengths, *[0] * (self.spans - len(lengths))

    def decode(self, words: Array) -> Iterator[tuple[slice, Span]]:
        """Each span, after the rows that it has."""
        first_record, first_page = ROW_WORDS * self.rows, self.size(self.rows, self.spans, 0)
        checkpoints = words[first_record - self.rows : first_record].tolist()
        for record in words[first_record:first_page].reshape(-1, SPAN_WORDS).tolist():
            first, length, position, source, target, table = record
            if length:
                rows = slice(first, first + length)
                kept = [(count, slot) for count, slot in enumerate(checkpoints[rows], 1) if slot != FRESH]
                pages = words[first_page + table :][: (position + length - 1) // PAGE + 1].tolist()
                yield rows, Span(position, length, pages, source, target, kept)


def pages_in_reach(window: int) -> int:
    """How many pages before its own a token may see through a sliding window."""
    return ceil_div(window - 1, PAGE)


def slots_after(span: Span, rows: int) -> list[int]:
    """Where the state after the span's first `rows` rows goes."""
    return [slot for count, slot in (*span.checkpoints, (span.length, span.target)) if count == rows]
