"""Any layout, and every conversion."""

import math

from bitlane.backends.copies import Route, take_all
from bitlane.backends.cpu.copies.arguments import fitted, move_list, tasks_for
from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.tensor.dtypes import NATIVE_NAMES
from bitlane.tensor.moves import Path, Stage

CHEAPEST_WORD = 4  # a narrower word takes as long


def plan_general(stage: Stage, cpu: Cpu) -> list[Call]:
    moves = fitted(stage.moves)
    to, source = moves[0].to.dtype, moves[0].source.dtype
    word = math.gcd(*(move.word for move in moves)) if to == source else to.itemsize
    variant = word if to == source else f"{NATIVE_NAMES[to]}_{NATIVE_NAMES[source]}"
    tasks = tasks_for(sum(move.to.nbytes for move in moves) * max(1, CHEAPEST_WORD // word), cpu)
    return [call(f"general_copy_{variant}", tasks, move_list(moves, word))]


GENERAL = Route(Path.GENERAL, take_all, plan_general)
