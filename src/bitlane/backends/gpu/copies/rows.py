"""Blocks and rows: runs that are dense on both sides."""

import math

from bitlane.backends.copies import Route, take_path
from bitlane.backends.gpu.copies.arguments import PACKS, Walk, fitted, launches
from bitlane.backends.gpu.device import Gpu, Launch
from bitlane.backends.kernel import Refusal, unless
from bitlane.tensor.moves import WIDEST_WORD, Axis, Move, Path, Stage

# Filling a chunk from narrower words pays on long runs, once there is work for the whole GPU.
LEAST_UNALIGNED_RUN_BYTES, LEAST_UNALIGNED_BYTES = 0, 0


def _gate(move: Move, gpu: Gpu) -> Refusal | None:
    is_long = move.run_bytes >= LEAST_UNALIGNED_RUN_BYTES and move.to.nbytes >= LEAST_UNALIGNED_BYTES
    return unless(move.aligned_word == WIDEST_WORD or is_long, "the runs are too short or few to be worth aligning")


def _walk(move: Move, word: int) -> Walk:
    _, *outer = map(Axis, move.to.shape[::-1], move.to.strides[::-1], move.source.strides[::-1])
    run = Axis(move.run_bytes // word, word, word)
    latest_start = (WIDEST_WORD - min(move.to.row_alignment, WIDEST_WORD)) // word
    return Walk(move, [run, run.in_steps_of(WIDEST_WORD // word, run.size + latest_start), *outer], own_axes=1)


def _plan(stage: Stage, gpu: Gpu) -> list[Launch]:
    moves = fitted(stage.moves, added_axes=1)
    word = math.gcd(*(move.aligned_word for move in moves))
    return [*launches([_walk(move, word) for move in moves], "rows.cu", "row_copy", *PACKS[word])]


BLOCK, ROWS = (Route(path, take_path(path, _gate), _plan) for path in (Path.BLOCK, Path.ROWS))
