"""Any layout, and every conversion."""

from functools import partial

from bitlane.backends.copies import Route, take_all
from bitlane.backends.gpu.copies.arguments import Walk, fitted, launches
from bitlane.backends.gpu.device import Gpu, Launch, instance
from bitlane.tensor import Tensor
from bitlane.tensor.moves import Move, Path, Stage

CONVERTED_AT_ONCE = 4


def _has_whole_packs(view: Tensor) -> bool:
    return view.shape[-1] % CONVERTED_AT_ONCE == 0 and view.row_alignment >= CONVERTED_AT_ONCE * view.itemsize


def walk_words(move: Move) -> Walk:
    word = move.aligned_word
    if move.converts:
        in_packs = _has_whole_packs(move.to) and _has_whole_packs(move.source)
        word = move.to.itemsize * (CONVERTED_AT_ONCE if in_packs else 1)
    return Walk(move, word, move.axes(word))


def plan_general(stage: Stage, gpu: Gpu) -> list[Launch]:
    first = stage.moves[0]
    types = (first.to.dtype, first.source.dtype) if first.converts else ("Raw", "Raw")
    kernel = partial(instance, "copies/general.cu", "general_copy", *types)
    return [*launches([walk_words(move) for move in fitted(stage.moves)], kernel)]


GENERAL = Route(Path.GENERAL, take_all, plan_general)
