"""Launching the moves of an eager call, which are made natively and have no plan."""

from itertools import permutations

from bitlane._executor import Copy
from bitlane.backends.cpu.copies.arguments import LEAST_BYTES_PER_THREAD, LEAST_STREAMED_BYTES, tasks_for
from bitlane.backends.cpu.copies.general import CHEAPEST_WORD
from bitlane.backends.cpu.device import Cpu
from bitlane.tensor.dtypes import NATIVE_NAMES


class Copier:
    def __init__(self, cpu: Cpu) -> None:
        self._cpu, self._plain = cpu, cpu.entry_point("unplanned_copy")
        self._converting = {
            (to, source): cpu.entry_point(f"general_copy_{NATIVE_NAMES[to]}_{NATIVE_NAMES[source]}")
            for to, source in permutations(NATIVE_NAMES, 2)
        }

    def run(self, work: Copy, nbytes: int, runs: int, converts: bool) -> bool:
        """False, with nothing written, if no kernel converts between the types."""
        entry = self._converting.get((work.to_type, work.source_type)) if converts else self._plain
        if not entry:
            return False
        cost = nbytes if nbytes > runs * CHEAPEST_WORD else runs * CHEAPEST_WORD
        tasks = tasks_for(cost, self._cpu) if cost > LEAST_BYTES_PER_THREAD else 1
        work.run(entry, tasks, self._cpu.threads, nbytes >= LEAST_STREAMED_BYTES)
        return True
