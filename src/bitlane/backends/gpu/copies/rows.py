"""Blocks and rows: runs that are dense on both sides."""

import math
from functools import partial

from bitlane.backends.copies import Route, take_path
from bitlane.backends.gpu.copies.arguments import PACKS, Walk, fitted, launches
from bitlane.backends.gpu.copies.general import plan_general
from bitlane.backends.gpu.device import Gpu, Launch, instance
from bitlane.backends.kernel import Refusal, unless
from bitlane.tensor.moves import WIDEST_WORD, Axis, Move, Path, Stage

# Aligned words this wide reach the speed of memory as they are, one to a load and a store.
WIDE_WORD = 8
# Gathering narrower ones into aligned stores pays on long runs, once there is work for the whole GPU.
LEAST_REALIGNED_RUN, LEAST_REALIGNED_WORDS = 128, 3 << 20


def _gate(move: Move, gpu: Gpu) -> Refusal | None:
    word = move.aligned_word
    is_large = move.run_bytes >= LEAST_REALIGNED_RUN * word and move.to.nbytes >= LEAST_REALIGNED_WORDS * word
    return unless(word >= WIDE_WORD or is_large, "the runs are unaligned, and too short or few to be worth realigning")


def _walk(move: Move, word: int) -> Walk:
    _, *outer = map(Axis, move.to.shape[::-1], move.to.strides[::-1], move.source.strides[::-1])
    run = Axis(move.run_bytes // word, word, word)
    latest_start = (WIDEST_WORD - min(move.to.row_alignment, WIDEST_WORD)) // word
    return Walk(move, word, [run, run.in_steps_of(WIDEST_WORD // word, run.size + latest_start), *outer], own_axes=1)


def _plan(stage: Stage, gpu: Gpu) -> list[Launch]:
    moves = fitted(stage.moves, added_axes=1)
    word = math.gcd(*(move.aligned_word for move in moves))
    if word >= WIDE_WORD:
        return plan_general(stage, gpu)
    kernel = partial(instance, "copies/rows.cu", "row_copy", PACKS[word][0])
    return [*launches([_walk(move, word) for move in moves], kernel)]


BLOCK, ROWS = (Route(path, take_path(path, _gate), _plan) for path in (Path.BLOCK, Path.ROWS))
