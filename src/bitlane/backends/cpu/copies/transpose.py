"""Transposed inputs."""

import math
from collections.abc import Sequence

from bitlane.backends.copies import Route, take_path
from bitlane.backends.cpu.copies.arguments import (
    MOST_AXES,
    VECTOR_BYTES,
    fitted,
    move_argument,
    move_list,
    should_stream,
    tasks_for,
)
from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.kernel import Refusal, unless
from bitlane.tensor import ceil_div, round_up
from bitlane.tensor.moves import Axis, Move, Path, Stage

LINE, SQUARE_BYTES = 64, 16
CLOSE_ROW_BYTES = 256
LEAST_WORDS = 12 << 10
TILE_BYTES, SOURCE_RUN_BYTES = 256 << 10, 1024  # a tile stays in L2, and its runs are long on both sides


def _gate(move: Move, cpu: Cpu) -> Refusal | None:
    x, y, *outer = move.transposed_axes()
    is_wide = x.size * move.word >= SQUARE_BYTES and y.size * move.word >= LINE
    return (
        unless(is_wide, "it is narrower than a register square or a cache line")
        or unless(move.to.nbytes >= LEAST_WORDS * move.word, "it is small enough to transpose within the cache")
        or unless(2 + len(outer) <= MOST_AXES, "it has too many axes")
    )


def _take(stage: Stage, cpu: Cpu) -> Sequence[Move] | Refusal:
    tiled = take_path(Path.TRANSPOSE, _gate)(stage, cpu)
    if isinstance(tiled, Refusal):
        return tiled
    # Riders are copied run by run, in as many tasks as suit the tiles.
    narrow = (move for move in stage.moves if move.path is Path.GENERAL and move.to.shape[-1] > 1)
    return [*tiled, *(move for move in narrow if move.to.nbytes <= tiled[0].to.nbytes)]


def _cut(axis: Axis, tile: int, least: int) -> Axis:
    """The axis of the tiles. A remainder of less than `least` joins the last tile."""
    return axis.in_steps_of(tile, axis.size - least + 1)


def _call(move: Move, riders: Sequence[Move], cpu: Cpu) -> Call:
    word = move.word
    x, y, *outer = move.transposed_axes()
    height = min(y.size, SOURCE_RUN_BYTES // word)
    width = min(x.size, round_up(TILE_BYTES // height, LINE) // word)
    tiles = [_cut(x, width, SQUARE_BYTES // word), _cut(y, height, VECTOR_BYTES[cpu.isa] // word), *outer]
    # An odd number of lines, so that a column of the tile spreads over all the cache's sets.
    scratch_pitch = (ceil_div(width * word + SQUARE_BYTES, LINE) | 1) * LINE
    streams = should_stream([move])
    in_place = y.to_stride < CLOSE_ROW_BYTES and not streams
    pitch = y.to_stride if in_place else scratch_pitch
    nbytes = sum(each.to.nbytes for each in (move, *riders))
    tasks = min(math.prod(axis.size for axis in tiles), tasks_for(nbytes, cpu))
    sides = (x, width, tiles[0].size), (y, height, tiles[1].size)
    arguments = move_argument(move, tiles), *sides, pitch, in_place, streams, move_list(fitted(riders), word=1)
    return call(f"tiled_transpose_{word}", tasks, *arguments)


def _plan(stage: Stage, cpu: Cpu) -> list[Call]:
    largest, *others = sorted((m for m in stage.moves if m.path is Path.TRANSPOSE), key=lambda move: -move.to.nbytes)
    riders = [move for move in stage.moves if move.path is not Path.TRANSPOSE]
    return [_call(largest, riders, cpu), *(_call(move, [], cpu) for move in others)]


TRANSPOSE = Route(Path.TRANSPOSE, _take, _plan, least_share_bytes=0)
