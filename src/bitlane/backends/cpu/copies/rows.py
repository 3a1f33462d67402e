"""Blocks and rows: runs that are dense on both sides."""

from bitlane.backends.copies import Route, take_path
from bitlane.backends.cpu.copies.arguments import (
    fitted,
    move_list,
    should_stream,
    tasks_for,
)
from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.tensor.moves import Path, Stage

LEAST_BYTES = 2048  # below this a call's own cost is all that counts, and the general kernel's is the least
# A shorter run has too many lines that it only partly covers.
LEAST_STREAMED_RUN_BYTES = 1024


def _plan(stage: Stage, cpu: Cpu) -> list[Call]:
    moves = fitted(stage.moves)
    streams = should_stream([move for move in moves if move.run_bytes >= LEAST_STREAMED_RUN_BYTES])
    tasks = tasks_for(sum(move.to.nbytes for move in moves), cpu)
    return [call("row_copy", tasks, move_list(moves, word=1), streams)]


BLOCK, ROWS = (Route[Cpu](path, take_path(path), _plan, LEAST_BYTES, LEAST_BYTES) for path in (Path.BLOCK, Path.ROWS))
