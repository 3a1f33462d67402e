"""Moves as kernels/gpu/copies/move.h reads them."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from bitlane.backends.gpu.device import Instance, Launch, launch
from bitlane.backends.steps import Argument
from bitlane.tensor import ceil_div
from bitlane.tensor.moves import Axis, Move

MOST_AXES, MOST_BYTES = 8, 1 << 30
THREADS, WORDS_PER_THREAD = 256, 4
# Moves to a launch. The smaller table makes a cheaper launch; the larger nearly fills the 4 KiB for parameters.
FEW_MOVES, MANY_MOVES = 2, 13
# A word of so many bytes, as the element type and the count of a Pack.
PACKS = {1: ("u8", 1), 2: ("u16", 1), 4: ("u32", 1), 8: ("u32", 2), 16: ("u32", 4)}


class Walk(NamedTuple):
    """A move with the axes that a kernel counts along, and how many of their points a block owns."""

    move: Move
    word: int
    axes: Sequence[Axis]
    per_block: int = THREADS * WORDS_PER_THREAD
    own_axes: int = 0  # leading axes that describe what lies inside one point


def fitted(moves: Sequence[Move], added_axes: int = 0) -> list[Move]:
    return [piece for move in moves for piece in move.pieces(MOST_AXES - added_axes, MOST_BYTES)]


def axis_argument(axis: Axis) -> Argument:
    return (axis.size, ceil_div(1 << 63, axis.size), axis.to_stride, axis.source_stride)


def launches(walks: Sequence[Walk], kernel: Callable[[int], Instance], *arguments: Argument) -> Iterator[Launch]:
    """For a kernel that takes a table of moves, and is instanced for the table's capacity."""
    capacity = FEW_MOVES if len(walks) <= FEW_MOVES else MANY_MOVES
    for first in range(0, len(walks), capacity):
        blocks = 0
        entries: list[Argument] = []
        for move, word, axes, per_block, own_axes in walks[first : first + capacity]:
            count = math.prod(axis.size for axis in axes[own_axes:])
            blocks += ceil_div(count, per_block)
            padded = [*axes, *[Axis(1, 0, 0)] * (MOST_AXES - len(axes))]
            counts = blocks, count, word, own_axes, len(axes)
            entries.append((move.to, move.source, counts, *map(axis_argument, padded)))
        table = (*entries, *[entries[-1]] * (capacity - len(entries)))
        yield launch(kernel(capacity), blocks, THREADS, table, *arguments)
