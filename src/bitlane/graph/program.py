"""Plans, and the programs that are linked from them."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any

import numpy as np

from bitlane.backends import Device
from bitlane.backends.steps import Executable, Locate, Location, Step, seconds_of
from bitlane.graph.memory import Arenas, plan_arena
from bitlane.graph.place import Placed, Placer, Transfer
from bitlane.ops import Node
from bitlane.tensor import Buffer, Role

NODES_BETWEEN_STOPS = 4


class Plan:
    """Placed nodes with their steps and their memory. Making one compiles nothing."""

    def __init__(self, nodes: Sequence[Node], placer: Placer, first: Device | None = None) -> None:
        self.items = placer.place(nodes, first)
        self.placed = [item for item in self.items if isinstance(item, Placed)]
        self.steps: dict[Placed, Sequence[Step]] = {p: p.kernel.plan(p.node, p.device) for p in self.placed}
        uses: dict[Device, list[list[Buffer]]] = {device: [] for device in placer.devices}
        for item in self.items:
            if isinstance(item, Transfer):
                uses[item.source_device].append([item.source])
                uses[item.device].append([item.destination])
            else:
                uses[item.device] += [list(step.buffers()) for step in self.steps[item]]
        self.offsets: dict[Device, dict[Buffer, int]] = {}
        self.arena_bytes: dict[Device, int] = {}
        for device, steps in uses.items():
            self.offsets[device], self.arena_bytes[device] = plan_arena(steps)

    @property
    def fallbacks(self) -> list[Placed]:
        return [placed for placed in self.placed if placed.device is not placed.home]

    def steps_on(self, device: Device) -> list[Step]:
        return [step for placed, steps in self.steps.items() if placed.device is device for step in steps]

    def link_external(self, externals: Sequence[Buffer]) -> Executable:
        """For a plan on one device. A run takes the addresses of `externals`, then of an arena if it needs one."""
        (device,) = self.offsets
        slots = {buffer: slot for slot, buffer in enumerate(externals)}

        def locate(buffer: Buffer) -> Location:
            if buffer.role is Role.TRANSIENT:
                return Location(self.offsets[device][buffer], len(externals))
            return Location(buffer.address, slots.get(buffer))

        return device.link(self.steps_on(device), locate)


@dataclass
class _Send:
    """A transfer, through host memory."""

    source: Device
    source_address: int
    destination: Device
    address: int
    nbytes: int

    def run(self, addresses: Sequence[int], stream: int | None) -> None:
        staged = np.empty(self.nbytes, np.uint8)
        self.source.read(self.source_address, staged)
        self.destination.write(self.address, staged)


class Program:
    """A plan at fixed addresses. Each split is one call: a graph replay, or one entry into the executor."""

    def __init__(self, plan: Plan, arenas: Arenas, *, stoppable: bool = False) -> None:
        """The host's splits of a `stoppable` one are cut into short calls."""
        self.plan = plan  # it keeps the operands alive
        self._arenas = {device: arenas.reserve(device, size) for device, size in plan.arena_bytes.items()}
        self._stages: list[Executable] = []
        for device, items in self._runs():
            if device:
                at_once = NODES_BETWEEN_STOPS if stoppable and not device.is_gpu else len(items)
                for first in range(0, len(items), at_once):
                    steps = [step for placed in items[first : first + at_once] for step in plan.steps[placed]]
                    self._stages.append(device.link(steps, self._locator(device), replayed=True))
            else:
                self._stages += map(self._link_transfer, items)

    def _runs(self) -> Iterator[tuple[Device | None, list[Any]]]:
        """Runs of placed nodes with their device, and runs of transfers with None."""
        runs = groupby(self.plan.items, lambda item: item.device if isinstance(item, Placed) else None)
        return ((device, list(items)) for device, items in runs)

    def _locator(self, device: Device) -> Locate:
        base, offsets = self._arenas[device].address, self.plan.offsets[device]
        return lambda buffer: Location(base + offsets[buffer] if buffer in offsets else buffer.address)

    def _link_transfer(self, transfer: Transfer) -> Executable:
        source = self._locator(transfer.source_device)(transfer.source).address
        destination = self._locator(transfer.device)(transfer.destination).address
        return _Send(transfer.source_device, source, transfer.device, destination, transfer.source.nbytes)

    def run(self, should_stop: Callable[[], bool] = bool) -> None:
        """Start the work. Reading a result waits for it."""
        for stage in self._stages:
            if should_stop():
                return
            stage.run((), None)

    def run_timed(self) -> list[tuple[Placed | Transfer, float]]:
        """Run, and return each item's seconds. Kernels that overlap in a plain run cannot here."""
        seconds = []
        for device, items in self._runs():
            if device:
                seconds += device.time_each([self.plan.steps[placed] for placed in items], self._locator(device))
            else:
                seconds += [seconds_of(self._link_transfer(transfer)) for transfer in items]
        return list(zip(self.plan.items, seconds, strict=True))
