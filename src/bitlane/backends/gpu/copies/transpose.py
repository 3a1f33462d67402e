"""Transposed inputs, with the small ones beside them in the same launch."""

from collections.abc import Sequence

from bitlane.backends.copies import LEAST_SHARE_BYTES, Route, take_path
from bitlane.backends.gpu.copies.arguments import PACKS, Walk, fitted, launches
from bitlane.backends.gpu.device import Gpu, Launch
from bitlane.backends.kernel import Refusal, unless
from bitlane.tensor import round_up
from bitlane.tensor.moves import Move, Path, Stage

SMALL_TILE, LARGE_TILE = 32, 64
LEAST_FILL, LEAST_WORDS = 0.0, 0
LARGE_TILES_PER_MULTIPROCESSOR = 4


def _fill(move: Move, tile: int) -> float:
    """The share of the tiles' words that lie inside the move."""
    x, y, *_ = move.transposed_axes()
    return x.size * y.size / (round_up(x.size, tile) * round_up(y.size, tile))


def _gate(move: Move, gpu: Gpu) -> Refusal | None:
    return (
        unless(move.aligned_word == move.word, "the elements are not aligned")
        or unless(move.to.nbytes >= LEAST_WORDS * move.word, "it is too small to repay a pass through shared memory")
        or unless(_fill(move, SMALL_TILE) >= LEAST_FILL, "most of each tile would be empty")
    )


def _take(stage: Stage, gpu: Gpu) -> Sequence[Move] | Refusal:
    tiled = take_path(Path.TRANSPOSE, _gate)(stage, gpu)
    if isinstance(tiled, Refusal):
        return tiled

    def joins(move: Move) -> bool:
        has_no_better_route = move.path in (Path.TRANSPOSE, Path.GENERAL) or move.to.nbytes < LEAST_SHARE_BYTES
        return has_no_better_route and move.aligned_word >= tiled[0].word

    return [tiled[0], *(move for move in stage.moves if move is not tiled[0] and joins(move))]


def _tile(move: Move, gpu: Gpu) -> int:
    words = move.to.nbytes // move.word
    is_plenty = words >= LARGE_TILE**2 * LARGE_TILES_PER_MULTIPROCESSOR * gpu.target.multiprocessors
    return LARGE_TILE if is_plenty and move.word <= 4 and _fill(move, LARGE_TILE) > 0.6 else SMALL_TILE


def _plan(stage: Stage, gpu: Gpu) -> list[Launch]:
    word, tile = stage.moves[0].word, _tile(stage.moves[0], gpu)

    def walk(move: Move) -> Walk:
        if move.path is not Path.TRANSPOSE or move.word != word or _gate(move, gpu):
            return Walk(move, move.axes(word))
        x, y, *outer = move.transposed_axes()
        return Walk(move, [x, y, x.in_steps_of(tile), y.in_steps_of(tile), *outer], per_block=1, own_axes=2)

    # Riders go first, or they would run alone at the end.
    walks = sorted(map(walk, fitted(stage.moves, added_axes=1)), key=lambda walk: walk.own_axes)
    return [*launches(walks, "transpose.cu", "tiled_transpose", *PACKS[word], tile)]


TRANSPOSE = Route(Path.TRANSPOSE, _take, _plan)
