"""Plans, and the programs that are linked from them."""

from collections.abc import Callable, Iterator, Sequence
from itertools import groupby, pairwise
from typing import Any

from bitlane.backends import Device
from bitlane.backends.steps import Executable, Location, Step, seconds_of
from bitlane.graph.crossings import Drain, Marks, Send, bus_of
from bitlane.graph.memory import Arenas, plan_arena
from bitlane.graph.place import Fetch, Placed, Placer, Transfer
from bitlane.graph.select import copy_steps
from bitlane.graph.streaming import Conveyor
from bitlane.ops import Node
from bitlane.tensor import Buffer, Role

NODES_BETWEEN_STOPS = 4


class Plan:
    """Placed nodes with their steps and their memory. Making one compiles nothing."""

    def __init__(self, nodes: Sequence[Node], placer: Placer, first: Device | None = None) -> None:
        self.items = placer.place(nodes, first)
        self.placed = [item for item in self.items if isinstance(item, Placed)]
        self.steps: dict[Placed | Transfer, Sequence[Step]] = {p: p.kernel.plan(p.node, p.device) for p in self.placed}
        uses: dict[Device, list[list[Buffer]]] = {device: [] for device in placer.devices}
        for item in self.items:
            if isinstance(item, Transfer):
                uses[item.source_device].append([item.source])
                uses[item.device].append([item.destination])
                if gpu := item.carrier:
                    self.steps[item] = copy_steps(gpu, item.destination, item.source)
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
        return [step for item, steps in self.steps.items() if _runs_on(item) is device for step in steps]

    def link_external(self, externals: Sequence[Buffer]) -> Executable:
        """For a plan on one device. A run takes the addresses of `externals`, then of an arena if it needs one."""
        (device,) = self.offsets
        slots = {buffer: slot for slot, buffer in enumerate(externals)}

        def locate(buffer: Buffer) -> Location:
            if buffer.role is Role.TRANSIENT:
                return Location(self.offsets[device][buffer], len(externals))
            return Location(buffer.address, slots.get(buffer))

        return device.link(self.steps_on(device), locate)


def _runs_on(item: Placed | Transfer) -> Device | None:
    """None for a transfer that has no steps."""
    return item.device if isinstance(item, Placed) else item.carrier


class Program:
    """A plan at fixed addresses. Each split is one call: a graph replay, or one entry into the executor."""

    def __init__(self, plan: Plan, arenas: Arenas, *, stoppable: bool = False) -> None:
        """The host's splits of a `stoppable` one are cut into short calls."""
        self.plan = plan  # it keeps the operands alive
        transfers = [item for item in plan.items if isinstance(item, Transfer)]
        carriers = dict.fromkeys(gpu for transfer in transfers if (gpu := transfer.carrier))
        shared = {end: bus_of(gpu) for t in transfers if (gpu := t.carrier) for end in (t.device, t.source_device)}
        self._arenas = {
            device: arenas.reserve(device, size, bus=None if device.is_gpu else shared.get(device))
            for device, size in plan.arena_bytes.items()
        }
        self._addresses = {
            buffer: arena.address + offset
            for device, arena in self._arenas.items()
            for buffer, offset in plan.offsets[device].items()
        }
        fetches = [transfer for transfer in transfers if isinstance(transfer, Fetch)]
        self._conveyors = {
            gpu: Conveyor(gpu, [fetch for fetch in fetches if fetch.device is gpu], arenas, self._locate)
            for gpu in dict.fromkeys(fetch.device for fetch in fetches)
        }
        self._stages: list[Executable] = [*map(Drain, carriers), *self._conveyors.values()]
        marks = Marks()
        for (where, items), (_, following) in pairwise([*self._runs(), (None, [None])]):
            if where is None:
                self._stages += marks.waits() if any(map(_touches_host_arena, items)) else ()
                self._stages += map(self._link_transfer, items)
            elif where.is_gpu:
                # A short run between two fetches is launched while the GPU waits for the bus, and needs no graph.
                self._link_gpu_run(where, items, marks, replayed=not isinstance(following[0], Fetch))
            else:
                at_once = NODES_BETWEEN_STOPS if stoppable else len(items)
                self._stages += marks.waits()
                self._stages += (self._link(where, items[i : i + at_once]) for i in range(0, len(items), at_once))

    def _runs(self) -> Iterator[tuple[Device | None, list[Any]]]:
        """Runs of items whose steps are on one device, and runs of other transfers with None."""
        return ((device, list(items)) for device, items in groupby(self.plan.items, _runs_on))

    def _locate(self, buffer: Buffer) -> Location:
        return Location(self._addresses.get(buffer, buffer.address))

    def _link(self, device: Device, items: Sequence[Placed | Transfer], *, replayed: bool = True) -> Executable:
        return device.link([step for item in items for step in self.plan.steps[item]], self._locate, replayed=replayed)

    def _link_gpu_run(self, gpu: Device, items: list[Placed | Transfer], marks: Marks, *, replayed: bool) -> None:
        """The host may go on once the last thing for it has been carried over."""
        carried = [(index, item) for index, item in enumerate(items, 1) if isinstance(item, Transfer)]
        cut = carried[-1][0] if carried and carried[-1][1].source_device is gpu else len(items)
        self._stages.append(self._link(gpu, items[:cut], replayed=replayed))
        if carried:
            self._stages.append(marks.place(gpu))
        if items[cut:]:
            self._stages.append(self._link(gpu, items[cut:], replayed=replayed))

    def _link_transfer(self, transfer: Transfer) -> Executable:
        if isinstance(transfer, Fetch):
            return self._conveyors[transfer.device].stages[transfer]
        source, destination = (self._locate(buffer).address for buffer in (transfer.source, transfer.destination))
        return Send(transfer.source_device, source, transfer.device, destination, transfer.source.nbytes)

    def run(self, should_stop: Callable[[], bool] = bool) -> None:
        """Start the work. Reading a result waits for it."""
        for stage in self._stages:
            if should_stop():
                return
            stage.run((), None)

    def run_timed(self) -> list[tuple[Placed | Transfer, float]]:
        """Run, and return each item's seconds. Kernels that overlap in a plain run cannot here."""
        seconds = []
        for owner in self._arenas:
            owner.synchronize()
        for conveyor in self._conveyors.values():
            conveyor.run((), None)
        for device, items in self._runs():
            if device:
                seconds += device.time_each([self.plan.steps[item] for item in items], self._locate)
            else:
                seconds += [seconds_of(self._link_transfer(t)) + seconds_of(Drain(t.device)) for t in items]
        return list(zip(self.plan.items, seconds, strict=True))


def _touches_host_arena(transfer: Transfer) -> bool:
    ends = (transfer.source, transfer.source_device), (transfer.destination, transfer.device)
    return any(buffer.role is Role.TRANSIENT and not device.is_gpu for buffer, device in ends)
