"""A dense destination of short rows, gathered from all the inputs in one launch."""

import math
from collections.abc import Sequence

from bitlane.backends.copies import MISFITS, Route
from bitlane.backends.gpu.copies.arguments import PACKS, THREADS, WORDS_PER_THREAD
from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.kernel import Refusal, unless
from bitlane.backends.steps import Argument
from bitlane.tensor import Tensor, ceil_div, round_up
from bitlane.tensor.moves import SHORT_ROW, Move, Path, Stage

RESIDENT_THREADS = 2048  # of a multiprocessor
LEAST_ROWS, MOST_PLANES = 1000, 65535
WIDEST_LONE_INPUT = 4  # the general kernel stores whole sectors too, if one input fills the rows


def _take(stage: Stage, gpu: Gpu) -> Sequence[Move] | Refusal:
    if not stage.short_rows:
        return Refusal(MISFITS[Path.SHORT_ROWS])
    word, to = min(move.aligned_word for move in stage.moves), stage.short_rows.to
    return (
        unless(word >= to.itemsize, "the elements are not aligned words")
        or unless(word == to.itemsize, "the rows can be copied in words wider than an element")
        or unless(to.shape[1] >= LEAST_ROWS and to.shape[0] <= MOST_PLANES, "a plane has too few of the rows")
        or unless(len(stage.moves) > 1 or to.shape[2] <= WIDEST_LONE_INPUT, "one input this wide needs no gathering")
        or stage.moves
    )


def _bands(columns: Sequence[Tensor]) -> list[Argument]:
    bands: list[Argument] = []
    while columns:
        first = columns[0]
        spacing = columns[min(1, len(columns) - 1)].offset - first.offset
        evenly = (first.restrided(first.shape, first.strides, index * spacing) for index in range(len(columns)))
        count = next((index for index, column in enumerate(evenly) if column != columns[index]), len(columns))
        bands.append((first, first.strides, spacing, count))
        columns = columns[count:]
    return bands


def _plan(stage: Stage, gpu: Gpu) -> list[Launch]:
    assert stage.short_rows
    to, columns = stage.short_rows
    planes, rows, width = to.shape
    rows_at_once = round_up(THREADS, math.lcm(width, WARP)) // width
    # A thread takes several rows only once there are enough threads to half fill the GPU.
    passes = min(WORDS_PER_THREAD, ceil_div(2 * to.size, RESIDENT_THREADS * gpu.target.multiprocessors))
    rows_per_block = rows_at_once * passes
    grid = ceil_div(rows, rows_per_block), planes
    kernel = instance("copies/short_rows.cu", "short_rows", *PACKS[to.itemsize])
    padded = (_bands(columns) * SHORT_ROW)[:SHORT_ROW]
    return [launch(kernel, grid, (width, rows_at_once), to, to.strides[0], rows, rows_per_block, tuple(padded))]


SHORT_ROWS = Route(Path.SHORT_ROWS, _take, _plan)
