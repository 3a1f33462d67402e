"""Blocks and rows: runs that are dense on both sides."""

from bitlane.backends.copies import Route, take_path
from bitlane.backends.cpu.copies.arguments import LEAST_BYTES_PER_TASK, LEAST_STREAMED_BYTES, fitted, move_list
from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.tensor.moves import Path, Stage

# A shorter run has too many lines that it only partly covers.
LEAST_STREAMED_RUN_BYTES = 1024


def _plan(stage: Stage, cpu: Cpu) -> list[Call]:
    moves = fitted(stage.moves)
    streams = sum(m.to.nbytes for m in moves if m.run_bytes >= LEAST_STREAMED_RUN_BYTES) >= LEAST_STREAMED_BYTES
    tasks = cpu.tasks(sum(move.to.nbytes for move in moves), LEAST_BYTES_PER_TASK)
    return [call("row_copy", tasks, move_list(moves, word=1), streams)]


BLOCK, ROWS = (Route[Cpu](path, take_path(path), _plan) for path in (Path.BLOCK, Path.ROWS))
