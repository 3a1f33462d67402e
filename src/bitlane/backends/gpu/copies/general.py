"""Any layout, and every conversion."""

import math

from bitlane.backends.copies import Route, take_all
from bitlane.backends.gpu.copies.arguments import PACKS, Walk, fitted, launches
from bitlane.backends.gpu.device import Gpu, Launch
from bitlane.tensor import Tensor
from bitlane.tensor.moves import Path, Stage

CONVERTED_AT_ONCE = 4


def _has_whole_packs(view: Tensor) -> bool:
    return view.shape[-1] % CONVERTED_AT_ONCE == 0 and view.row_alignment >= CONVERTED_AT_ONCE * view.itemsize


def _plan(stage: Stage, gpu: Gpu) -> list[Launch]:
    moves = fitted(stage.moves)
    to, source = moves[0].to.dtype, moves[0].source.dtype
    types: tuple[object, object]
    if to == source:
        word = math.gcd(*(move.aligned_word for move in moves))
        element, count = PACKS[word]
        types = element, element
    else:
        count = CONVERTED_AT_ONCE if all(_has_whole_packs(m.to) and _has_whole_packs(m.source) for m in moves) else 1
        types, word = (to, source), count * to.itemsize
    return [*launches([Walk(move, move.axes(word)) for move in moves], "general.cu", "general_copy", *types, count)]


GENERAL = Route(Path.GENERAL, take_all, _plan)
