"""A dense destination of short rows, gathered from all the inputs in one launch."""

import math
from collections.abc import Sequence

from bitlane.backends.copies import MISFITS, Route
from bitlane.backends.gpu.copies.arguments import PACKS, THREADS, WORDS_PER_THREAD, axis_argument
from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.kernel import Refusal, unless
from bitlane.backends.steps import Argument
from bitlane.tensor import ceil_div, round_up
from bitlane.tensor.moves import SHORT_ROW, Axis, Move, Path, Stage


def _take(stage: Stage, gpu: Gpu) -> Sequence[Move] | Refusal:
    if not stage.short_rows:
        return Refusal(MISFITS[Path.SHORT_ROWS])
    word, itemsize = min(move.aligned_word for move in stage.moves), stage.short_rows.to.itemsize
    return (
        unless(word >= itemsize, "the elements are not aligned words")
        or unless(word == itemsize, "the rows can be copied in words wider than an element")
        or stage.moves
    )


def _plan(stage: Stage, gpu: Gpu) -> list[Launch]:
    assert stage.short_rows
    to, columns = stage.short_rows
    planes, rows, width = to.shape
    whole_rows_and_warps = math.lcm(width, WARP)
    rows_at_once = round_up(THREADS // 2, whole_rows_and_warps) // width
    blocks = ceil_div(rows, rows_at_once * WORDS_PER_THREAD)
    table: Argument = tuple((column, column.strides) for column in (columns * SHORT_ROW)[:SHORT_ROW])
    counters = (axis_argument(Axis(size, 0, 0)) for size in (width, blocks))
    kernel = instance("copies/short_rows.cu", "short_rows", *PACKS[to.itemsize])
    return [
        launch(kernel, planes * blocks, rows_at_once * width, to, to.strides[0], rows, rows_at_once, *counters, table)
    ]


SHORT_ROWS = Route(Path.SHORT_ROWS, _take, _plan)
