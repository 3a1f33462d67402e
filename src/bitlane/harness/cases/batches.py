"""Batches for the cases of ops that take one, with the caches and states that they point into."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from bitlane.harness.case import Inputs
from bitlane.ops import Batch, Family, q8_cache
from bitlane.ops.attention import NO_WINDOW
from bitlane.ops.batch import FRESH, PAGE, Span, pages_in_reach
from bitlane.tensor import F16, U8, Array, Role, Tensor, ceil_div


@dataclass(frozen=True)
class Layout:
    family: Family
    places: tuple[tuple[int, int], ...]  # the position and the length of each span
    padding: int = 0  # rows; with any, there is an unused span too

    @property
    def rows(self) -> int:
        return sum(length for _, length in self.places) + self.padding

    @cached_property
    def spans(self) -> list[Span]:
        """Pages are in no order. Every other span updates its state in place, and prompts have checkpoints."""
        pages, slots = np.random.default_rng(0).permutation(self.pages).tolist(), iter(range(FRESH + 1, self.slots))
        spans = []
        for index, (position, length) in enumerate(self.places):
            own = [pages.pop() for _ in range(0, position + length, PAGE)]
            source = next(slots)
            target = next(slots) if index % 2 else source
            has_checkpoints = self.family is Family.PREFILL and len(self.places) > 1
            checkpoints = [(rows, next(slots)) for rows in range(PAGE, length, PAGE)[: 2 * has_checkpoints]]
            spans.append(Span(position, length, own, source, target, checkpoints))
        return spans

    @property
    def pages(self) -> int:
        return sum(ceil_div(position + length, PAGE) for position, length in self.places)

    @property
    def slots(self) -> int:
        return FRESH + 2 + (len(self.places) - 1) * (4 if self.family is Family.PREFILL else 2)

    def batch(self, on: Inputs) -> Batch:
        shape = self.rows, len(self.places) + bool(self.padding), self.family
        words = Batch(Tensor.empty((0,)), *shape).encode([0] * (self.rows - self.padding), self.spans)
        return Batch(on.array(np.array(words, np.int32)), *shape)

    def cache(self, on: Inputs, heads: int, size: int, window: int = NO_WINDOW, *, q8: bool = False) -> Tensor:
        """With NaN past the end of each sequence, and in the pages that are out of its window's reach."""

        def draw(rng: np.random.Generator) -> Array:
            cells = rng.standard_normal((self.pages, heads, PAGE, size), np.float32).astype(F16)
            for span in self.spans:
                cells[span.pages[-1], :, (span.position + span.length - 1) % PAGE + 1 :] = np.nan
                cells[list(span.pages[: max(0, span.position // PAGE - pages_in_reach(window))])] = np.nan
            if not q8:
                return cells
            stored = np.zeros((*cells.shape[:3], q8_cache.cell_bytes(size)), U8)
            codes, scales = q8_cache.planes(stored, size)
            codes[...], scales[...] = q8_cache.encoded(cells)
            return stored

        return on.random(draw, Role.STATE)

    def states(self, on: Inputs, *shape: int, scale: float = 1) -> Tensor:
        return on.normal(self.slots, *shape, scale=scale, role=Role.STATE)

    def __str__(self) -> str:
        (position, length), *others = self.places
        if others:
            return f"{len(self.places)} {'prompts' if self.family is Family.PREFILL else 'replies'}"
        return f"n={length}" + f" at {position}" * bool(position)


def one(rows: int, position: int = 0) -> Layout:
    """A few rows are of a reply. More are of a prompt, and start at a page."""
    if rows < 4:
        return Layout(Family.DECODE, ((position, rows),))
    return Layout(Family.PREFILL, ((position // PAGE * PAGE, rows),))


def replies(count: int, position: int) -> Layout:
    return Layout(Family.DECODE, ((position, 1),) * count)


UNEVEN_REPLIES = Layout(Family.DECODE, ((0, 1), (300, 1), (62, 5), (64, 1), (127, 1)), padding=3)
UNEVEN_PROMPTS = Layout(Family.PREFILL, ((128, 70), (0, 1), (200, 18), (0, 33)), padding=6)
