"""Transposed inputs, with the small ones beside them in the same launch."""

from collections.abc import Sequence
from functools import partial

from bitlane.backends.copies import LEAST_SHARE_BYTES, Route, take_path
from bitlane.backends.gpu.copies.arguments import PACKS, Walk, fitted, launches
from bitlane.backends.gpu.copies.general import walk_words
from bitlane.backends.gpu.device import Gpu, Launch, instance
from bitlane.backends.kernel import Refusal, unless
from bitlane.tensor import round_up
from bitlane.tensor.moves import Move, Path, Stage

SMALL_TILE = 32
LARGE_TILES = {1: 64, 2: 64, 4: 64, 8: 32, 16: 32}  # by the bytes of a word
# Narrower or smaller than this, the general kernel finds its scattered reads in L1, and has no barrier to wait at.
LEAST_WIDTH, LEAST_HEIGHT, LEAST_WORDS = 24, 16, 4096
LARGE_TILES_PER_MULTIPROCESSOR = 4


def _gate(move: Move, gpu: Gpu) -> Refusal | None:
    x, y, *_ = move.transposed_axes()
    return (
        unless(move.aligned_word == move.word, "the elements are not aligned")
        or unless(x.size >= LEAST_WIDTH and y.size >= LEAST_HEIGHT, "most of each tile would be empty")
        or unless(move.to.nbytes >= LEAST_WORDS * move.word, "it is too small to repay a pass through shared memory")
    )


def _take(stage: Stage, gpu: Gpu) -> Sequence[Move] | Refusal:
    tiled = take_path(Path.TRANSPOSE, _gate)(stage, gpu)
    if isinstance(tiled, Refusal):
        return tiled
    others = (move for move in stage.moves if move is not tiled[0])
    riders = (m for m in others if m.path in (Path.TRANSPOSE, Path.GENERAL) or m.to.nbytes < LEAST_SHARE_BYTES)
    return [tiled[0], *riders]


def _is_large(move: Move, tile: int, gpu: Gpu) -> bool:
    """Small work wants many short blocks. Large work wants many loads in flight, and whole sectors."""
    x, y, *_ = move.transposed_axes()
    is_half_full = 2 * x.size * y.size > round_up(x.size, tile) * round_up(y.size, tile)
    tiles = move.to.nbytes // (move.word * tile * tile)
    return is_half_full and tiles >= LARGE_TILES_PER_MULTIPROCESSOR * gpu.target.multiprocessors


def _plan(stage: Stage, gpu: Gpu) -> list[Launch]:
    word = stage.moves[0].word
    is_large = _is_large(stage.moves[0], LARGE_TILES[word], gpu)
    tile = LARGE_TILES[word] if is_large else SMALL_TILE

    def walk(move: Move) -> Walk:
        if move.path is not Path.TRANSPOSE or move.word != word or _gate(move, gpu):
            return walk_words(move)
        x, y, *outer = move.transposed_axes()
        return Walk(move, word, [x, y, x.in_steps_of(tile), y.in_steps_of(tile), *outer], per_block=1, own_axes=2)

    # Riders go first, or they would run alone at the end.
    walks = sorted(map(walk, fitted(stage.moves, added_axes=1)), key=lambda walk: walk.own_axes)
    kernel = partial(instance, "copies/transpose.cu", "tiled_transpose", *PACKS[word], LARGE_TILES[word])
    return [*launches(walks, kernel, is_large)]


TRANSPOSE = Route(Path.TRANSPOSE, _take, _plan)
