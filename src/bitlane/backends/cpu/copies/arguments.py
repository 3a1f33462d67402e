"""Moves as kernels/cpu/copies/move.h reads them."""

import math
from collections.abc import Sequence

from bitlane.backends.steps import Argument
from bitlane.tensor.moves import Axis, Move

MOST_AXES = 8
LEAST_BYTES_PER_TASK = 128 << 10
# A destination this large would not stay in the cache beside its source, so it is written past the cache.
LEAST_STREAMED_BYTES = 12 << 20


def fitted(moves: Sequence[Move]) -> list[Move]:
    return [piece for move in moves for piece in move.pieces(MOST_AXES)]


def move_argument(move: Move, axes: Sequence[Axis]) -> Argument:
    padding = [Axis(1, 0, 0)] * (MOST_AXES - len(axes))
    return (move.to, move.source, math.prod(axis.size for axis in axes), *axes, *padding)


def move_list(moves: Sequence[Move], word: int) -> Argument:
    return (len(moves), *(move_argument(move, move.axes(word)) for move in moves))
