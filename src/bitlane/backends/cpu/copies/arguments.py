"""What the routes share: sizes, tasks, and moves as kernels/cpu/copies/move.h reads them."""

import math
from collections.abc import Sequence

from bitlane.backends.cpu.device import Cpu
from bitlane.backends.steps import Argument
from bitlane.tensor.moves import Axis, Move

MOST_AXES = 8
VECTOR_BYTES = {"avx512": 64, "avx2": 32, "neon": 16, "portable": 16}
LEAST_BYTES_PER_THREAD, LEAST_BYTES_PER_EXTRA_TASK = 128 << 10, 512 << 10
# A destination this large would not stay in the cache beside its source, so it is written past the cache.
LEAST_STREAMED_BYTES = 8 << 20


def tasks_for(nbytes: int, cpu: Cpu) -> int:
    """A small copy gets one task a thread, so that a thread tends to meet the bytes that its cache holds."""
    return max(
        min(cpu.threads, cpu.tasks(nbytes, LEAST_BYTES_PER_THREAD)), cpu.tasks(nbytes, LEAST_BYTES_PER_EXTRA_TASK)
    )


def should_stream(moves: Sequence[Move]) -> bool:
    return sum(move.to.nbytes for move in moves) >= LEAST_STREAMED_BYTES


def fitted(moves: Sequence[Move]) -> list[Move]:
    return [piece for move in moves for piece in move.pieces(MOST_AXES)]


def move_argument(move: Move, axes: Sequence[Axis]) -> Argument:
    padding = [Axis(1, 0, 0)] * (MOST_AXES - len(axes))
    return (move.to, move.source, math.prod(axis.size for axis in axes), *axes, *padding)


def move_list(moves: Sequence[Move], word: int) -> Argument:
    return (len(moves), *(move_argument(move, move.axes(word)) for move in moves))
