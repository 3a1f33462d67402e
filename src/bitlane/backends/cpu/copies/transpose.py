"""Transposed inputs."""

from collections.abc import Sequence

from bitlane.backends.copies import Route, take_path
from bitlane.backends.cpu.copies.arguments import MOST_AXES, fitted, move_argument, move_list, should_stream, tasks_for
from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.kernel import Refusal, unless
from bitlane.tensor.moves import Move, Path, Stage

LINE, SQUARE_BYTES = 64, 16
LEAST_WORDS = 12 << 10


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


def _call(move: Move, riders: Sequence[Move], cpu: Cpu) -> Call:
    tasks = tasks_for(sum(each.to.nbytes for each in (move, *riders)), cpu)
    arguments = move_argument(move, move.transposed_axes()), should_stream([move]), move_list(fitted(riders), word=1)
    return call(f"tiled_transpose_{move.word}", tasks, *arguments)


def _plan(stage: Stage, cpu: Cpu) -> list[Call]:
    largest, *others = sorted((m for m in stage.moves if m.path is Path.TRANSPOSE), key=lambda move: -move.to.nbytes)
    riders = [move for move in stage.moves if move.path is not Path.TRANSPOSE]
    return [_call(largest, riders, cpu), *(_call(move, [], cpu) for move in others)]


TRANSPOSE = Route(Path.TRANSPOSE, _take, _plan, least_share_bytes=0)
