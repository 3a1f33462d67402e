"""The copy planner: concat, copy and making a view dense all become moves, which every backend classifies alike."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from itertools import accumulate, pairwise
from operator import mul
from typing import NamedTuple

from bitlane.tensor.layout import Shape, ceil_div, merge_axes
from bitlane.tensor.view import Tensor

WIDEST_WORD = 16  # bytes
SHORT_ROW = 16  # elements, at most
LEAST_ROW_BYTES, LEAST_BLOCK_BYTES = 32, 16 << 10
LEAST_STAGED_TRANSPOSE = 1 << 18  # elements; below it, a second pass costs more than converting with strides


class Path(StrEnum):
    """The classes of layout, by the names of the kernels that serve them."""

    SHORT_ROWS = "short_rows"
    TRANSPOSE = "tiled_transpose"
    BLOCK = "block_copy"
    ROWS = "row_copy"
    GENERAL = "general_copy"


class Axis(NamedTuple):
    size: int
    to_stride: int
    source_stride: int

    def in_steps_of(self, step: int, size: int = 0) -> Axis:
        """The axis that visits every `step`th point of this one."""
        return Axis(ceil_div(size or self.size, step), step * self.to_stride, step * self.source_stride)


@dataclass(frozen=True, eq=False)
class Move:
    """Two views of one shape, with the destination's strides positive and falling.

    The last axis is the run, which is dense on both sides and may be a single element.
    """

    to: Tensor
    source: Tensor

    @staticmethod
    def between(to: Tensor, source: Tensor) -> Move:
        """From any two views of one shape that is not empty."""
        # Of the elements that a zero stride sends to one place, the last stays.
        forward = tuple(slice(None, None, 1 if s > 0 else -1) if s else slice(-1, None) for s in to.strides)
        order = sorted(range(to.ndim), key=lambda axis: -abs(to.strides[axis]))
        to, source = to[forward].transpose(*order), source[forward].transpose(*order)
        shape, (to_strides, source_strides) = merge_axes(to.shape, [to.strides, source.strides])
        if to_strides[-1:] + source_strides[-1:] != (to.itemsize, source.itemsize):
            shape, to_strides = (*shape, 1), (*to_strides, to.itemsize)
            source_strides = (*source_strides, source.itemsize)
        return Move(to.restrided(shape, to_strides), source.restrided(shape, source_strides))

    @property
    def converts(self) -> bool:
        return self.to.dtype != self.source.dtype

    @property
    def run_bytes(self) -> int:
        return self.to.shape[-1] * self.to.itemsize

    @property
    def word(self) -> int:
        """The widest access that a run is a whole number of."""
        return math.gcd(self.run_bytes, WIDEST_WORD)

    @property
    def aligned_word(self) -> int:
        """The widest such access that is aligned on both sides."""
        return math.gcd(self.word, self.to.row_alignment, self.source.row_alignment)

    def axes(self, word: int) -> list[Axis]:
        """Innermost first, for a kernel that writes `word` bytes at a time. There is at least one."""
        run = Axis(self.run_bytes // word, word, word * self.source.itemsize // self.to.itemsize)
        outer = list(map(Axis, self.to.shape[:-1], self.to.strides, self.source.strides))[::-1]
        return outer if outer and run.size == 1 else [run, *outer]

    @cached_property
    def path(self) -> Path:
        """Short rows are a property of a whole stage, not of one move."""
        if self.converts:
            return Path.GENERAL
        if self.to.ndim == 1 or self.run_bytes >= LEAST_BLOCK_BYTES:
            return Path.BLOCK
        if self.run_bytes >= LEAST_ROW_BYTES:
            return Path.ROWS
        if self.run_bytes == self.word == self.to.strides[-2] and self.word in self.source.strides[:-2]:
            return Path.TRANSPOSE
        return Path.GENERAL

    def transposed_axes(self) -> list[Axis]:
        """For a transpose: the axis along which the destination is dense, the source's, and then the rest."""
        first, *rest = self.axes(self.word)
        return [first, *sorted(rest, key=lambda axis: axis.source_stride != self.word)]

    def pieces(self, most_axes: int, most_bytes: float = math.inf) -> Iterator[Move]:
        """This move, cut to fit a kernel's limits."""
        shape = self.to.shape
        if len(shape) > most_axes:
            axis = shape.index(min(shape[:-1]))
            cuts: Sequence[int] = range(shape[axis] + 1)
        elif self.to.nbytes > most_bytes:
            axis = shape.index(max(shape))
            cuts = (0, shape[axis] // (2 * WIDEST_WORD) * WIDEST_WORD or shape[axis] // 2, shape[axis])
        else:
            yield self
            return
        for start, stop in pairwise(cuts):
            index = (*[slice(None)] * axis, slice(start, stop))
            yield from Move.between(self.to[index], self.source[index]).pieces(most_axes, most_bytes)


class ShortRows(NamedTuple):
    """A destination (planes, rows, n) whose planes are dense, and the source (planes, rows) of each column."""

    to: Tensor
    columns: tuple[Tensor, ...]


class Stage(NamedTuple):
    """Moves that may run in any order. It must be over before the next stage starts."""

    moves: Sequence[Move]
    short_rows: ShortRows | None = None  # all the moves at once, if they have that form


def plan_concat(out: Tensor, parts: Sequence[Tensor], axis: int) -> list[Stage]:
    if not out.nbytes:
        return []
    parts = [part for part in parts if part.size]
    if len(parts) == 1:
        return plan_copy(out, parts[0])
    starts = accumulate((part.shape[axis] * out.strides[axis] for part in parts), initial=0)
    moves = [
        Move.between(out.restrided(part.shape, out.strides, start), part)
        for part, start in zip(parts, starts, strict=False)
    ]
    return [Stage(moves, _short_rows(out, parts, axis))]


def plan_copy(out: Tensor, source: Tensor) -> list[Stage]:
    """What one move cannot do goes through a dense transient."""
    if not out.nbytes:
        return []

    def through(dense: Tensor) -> list[Stage]:
        return plan_copy(dense, source) + plan_copy(out, dense)

    shape = _common_shape(out, source)
    if shape is None:
        return through(Tensor.empty(source.shape, source.dtype))
    move = Move.between(out.reshape(*shape), source.reshape(*shape))
    if not move.converts:
        to, part = (view[..., 0] if view.shape[-1] == 1 else view for view in (move.to, move.source))
        return [Stage([move], _short_rows(to, [part], to.ndim - 1))]
    out, source = move.to, move.source
    if out.row_alignment < out.itemsize:
        return through(Tensor.empty(out.shape, out.dtype))
    dense = Tensor.empty(source.shape, source.dtype)
    transposes = source.size >= LEAST_STAGED_TRANSPOSE and Move.between(dense, source).path is Path.TRANSPOSE
    return through(dense) if transposes or source.row_alignment < source.itemsize else [Stage([move])]


def _common_shape(*views: Tensor) -> Shape | None:
    """A shape that all the views can take without a copy."""
    merged = (merge_axes(view.shape, [view.strides])[0] for view in views)
    cuts = sorted({cut for shape in merged for cut in accumulate(reversed(shape), mul, initial=1)}, reverse=True)
    if any(outer % inner for outer, inner in pairwise(cuts)):
        return None
    return tuple(outer // inner for outer, inner in pairwise(cuts))


def _short_rows(out: Tensor, parts: Sequence[Tensor], axis: int) -> ShortRows | None:
    """A row is all that lies from `axis` inwards."""
    width = math.prod(out.shape[axis:])
    if axis < 1 or width > SHORT_ROW or out.itemsize > WIDEST_WORD:
        return None
    outer, strides = merge_axes(out.shape[:axis], [view.strides[:axis] for view in (out, *parts)])
    if not 1 <= len(outer) <= 2:
        return None
    shape = (1, *outer)[-2:]
    to, *sources = (
        view.restrided(shape + view.shape[axis:], (0, *steps)[-2:] + view.strides[axis:])
        for view, steps in zip((out, *parts), strides, strict=True)
    )
    if not to[0].is_dense:
        return None
    columns = [
        source.restrided(shape, source.strides[:2], shift) for source in sources for shift in _shifts(source[0, 0])
    ]
    return ShortRows(to.reshape(*shape, width), tuple(columns))


def _shifts(view: Tensor) -> list[int]:
    """From a view's first element to each of them, in order."""
    shifts = [0]
    for size, stride in zip(view.shape, view.strides, strict=True):
        shifts = [shift + index * stride for shift in shifts for index in range(size)]
    return shifts
