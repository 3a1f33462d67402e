"""The CPU as plans see it."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import cast

from bitlane.backends import native
from bitlane.backends.device import Device
from bitlane.backends.host import has_deep_l1
from bitlane.backends.signatures import check_arguments, signature_of
from bitlane.backends.steps import Argument, Executable, Locate, Step
from bitlane.tensor import I32, Role, Tensor

# Tasks are claimed one by one, so several a thread even out threads of unequal speed.
TASKS_PER_THREAD = 4


@dataclass(frozen=True, kw_only=True)
class Call(Step):
    entry: str
    tasks: int


def call(entry: str, tasks: int, *arguments: Argument) -> Call:
    """Run the function that BL_ENTRY exports as `entry`, once for each task."""
    return Call(entry=entry, tasks=tasks, arguments=arguments)


class Cpu(Device):
    checks_arguments = False  # against each kernel's parameters. It slows linking, so only the tests turn it on.

    def __init__(self, name: str, isa: str, threads: int) -> None:
        super().__init__()
        self.name, self.isa, self.threads = name, isa, threads
        self.description = f"{isa}, {threads} thread{'s' * (threads > 1)}"
        self.has_deep_l1 = has_deep_l1()
        self._library = native.library(f"cpu_{isa}")

    def tasks(self, items: int, least_per_task: int = 1) -> int:
        """Into how many tasks to cut `items`. A single task runs on the calling thread, with no hand-over."""
        if self.threads == 1:
            return 1
        tasks = max(1, min(items // max(1, least_per_task), self.threads * TASKS_PER_THREAD))
        return tasks if tasks < self.threads else tasks - tasks % self.threads

    def entry_point(self, entry: str) -> int:
        return native.entry_point(self._library, entry)

    def link(self, steps: Sequence[Step], locate: Locate, *, replayed: bool = False) -> Executable:
        calls = cast("Sequence[Call]", steps)
        if self.checks_arguments:
            for c in calls:
                check_arguments(c.entry, signature_of(self._library, c.entry), c.arguments)
        resolved = ((self.entry_point(c.entry), c.tasks, c.arguments) for c in calls)
        return native.link_on_host(resolved, locate, self.threads)

    def stream_read(self, source: Tensor) -> tuple[list[Step], Tensor]:
        sums = self.zeros((self.threads * TASKS_PER_THREAD,), I32, Role.PORT)
        ways = [(streams, ahead) for streams in (2, 4, 8) for ahead in (0, 2048)] + [(1, 8192)]
        return [call("stream_read", sums.size, sums, source, source.nbytes, *way) for way in ways], sums
