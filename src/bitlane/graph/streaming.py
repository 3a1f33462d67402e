"""Bringing weights that live on the host to a GPU, ahead of the products that read them.

They are copied into a ring, in a lane of their own, as soon as there is room. Just before its product, each is taken
from there into the GPU's layout, in the arena, which frees its room for later ones.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import cast

from bitlane.backends import Device
from bitlane.backends.gpu.bus import Lane
from bitlane.backends.gpu.device import Gpu
from bitlane.backends.gpu.relayout import relayout
from bitlane.backends.steps import Executable, Locate, Step
from bitlane.graph.memory import Arenas
from bitlane.graph.place import Fetch
from bitlane.graph.select import copy_steps
from bitlane.quants import Packed, is_quantized
from bitlane.tensor import ALIGNMENT, U8, Buffer, Role, Tensor, round_up

RING_WEIGHTS = 3  # of the largest, which is about a layer
# With at most so many choices for each expert, many go unchosen. The others are read straight from the host.
FEW_CHOICES = 2


class Conveyor:
    """The fetches of one program on one GPU."""

    def __init__(self, gpu: Device, fetches: Sequence[Fetch], arenas: Arenas, locate: Locate) -> None:
        self._gpu = cast("Gpu", gpu)
        self.bus = bus = self._gpu.bus
        reached = {fetch: bus.reach(fetch.source) for fetch in fetches if _is_sparse(fetch)}
        copied = [fetch for fetch in fetches if not reached.get(fetch)]
        sizes = [round_up(fetch.source.nbytes, ALIGNMENT) for fetch in copied]
        room = min(sum(sizes), RING_WEIGHTS * max(sizes, default=0))
        self._ring = arenas.reserve(gpu, room, "ring")
        starts, waits_for = ring_places(sizes, room)
        self._addresses = {fetch: self._ring.address + start for fetch, start in zip(copied, starts, strict=True)}
        self._arrived, self._taken = {fetch: bus.event() for fetch in copied}, bus.event()
        self._freed_by: dict[Fetch | None, list[Fetch]] = defaultdict(list)
        for fetch, index in zip(copied, waits_for, strict=True):
            self._freed_by[copied[index] if index >= 0 else None].append(fetch)
        self.stages = {
            fetch: _Arrival(self, fetch, gpu.link(self._steps(fetch, reached.get(fetch)), locate)) for fetch in fetches
        }

    def _steps(self, fetch: Fetch, on_host: int | None) -> Sequence[Step]:
        source = Buffer(fetch.source.nbytes, Role.PORT, address=on_host or self._addresses[fetch])
        if not (isinstance(fetch.weight, Packed) and is_quantized(fetch.weight)):
            return copy_steps(self._gpu, fetch.destination, source)
        weight, ids = replace(fetch.weight, buffer=fetch.destination), fetch.ids if on_host else None
        return relayout(self._gpu, fetch.source_device, weight, Tensor.dense(source, (source.nbytes,), U8), ids)

    def run(self, addresses: Sequence[int], stream: int | None) -> None:
        """At the program's start."""
        self.refill(None)

    def await_copy(self, fetch: Fetch) -> None:
        if fetch in self._arrived:
            self.bus.hold(Lane.KERNELS, self._arrived[fetch])

    def refill(self, taken: Fetch | None) -> None:
        """Start the copies that have room once the kernels so far are done."""
        if freed := self._freed_by.get(taken):
            self.bus.record(self._taken, Lane.KERNELS)
            self.bus.hold(Lane.COPIES, self._taken)
            for fetch in freed:
                self.bus.copy(self._addresses[fetch], fetch.source)
                self.bus.record(self._arrived[fetch], Lane.COPIES)


@dataclass
class _Arrival:
    conveyor: Conveyor
    fetch: Fetch
    take: Executable

    def run(self, addresses: Sequence[int], stream: int | None) -> None:
        self.conveyor.await_copy(self.fetch)
        self.take.run((), None)
        self.conveyor.refill(self.fetch)


def _is_sparse(fetch: Fetch) -> bool:
    weight = fetch.weight
    return fetch.ids is not None and is_quantized(weight) and fetch.ids.size <= FEW_CHOICES * weight.shape[0]


def ring_places(sizes: Sequence[int], room: int) -> tuple[list[int], list[int]]:
    """Where each item starts, and the latest earlier one that must have left by then, or -1. They come in order."""
    starts: list[int] = []
    waits_for, end, gone = [], 0, -1
    for size in sizes:
        start = end if end + size <= room else 0
        end = start + size
        in_the_way = (i for i in range(gone + 1, len(starts)) if starts[i] < end and start < starts[i] + sizes[i])
        gone = max(in_the_way, default=gone)
        starts.append(start)
        waits_for.append(gone)
    return starts, waits_for
