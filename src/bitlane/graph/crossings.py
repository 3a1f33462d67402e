"""The stages of a program that lie between its devices.

A GPU's kernels carry transients to and from the host's arena, which is pinned. So the host must not touch that arena
until the latest of those kernels has finished, and need not wait for any after it.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from bitlane.backends import Device
from bitlane.backends.gpu.bus import Bus, Lane
from bitlane.backends.gpu.device import Gpu
from bitlane.backends.steps import Executable


def bus_of(gpu: Device) -> Bus:
    return cast("Gpu", gpu).bus


@dataclass
class Send:
    """A transfer through memory of its own, which waits for its source."""

    source: Device
    source_address: int
    destination: Device
    address: int
    nbytes: int

    def run(self, addresses: Sequence[int], stream: int | None) -> None:
        staged = np.empty(self.nbytes, np.uint8)
        self.source.read(self.source_address, staged)
        self.destination.write(self.address, staged)


@dataclass
class Drain:
    """Waits for all of a device's work, such as an earlier program's."""

    device: Device

    def run(self, addresses: Sequence[int], stream: int | None) -> None:
        self.device.synchronize()


@dataclass
class _Mark:
    bus: Bus
    event: Any

    def run(self, addresses: Sequence[int], stream: int | None) -> None:
        self.bus.record(self.event, Lane.KERNELS)


class _Wait(_Mark):
    def run(self, addresses: Sequence[int], stream: int | None) -> None:
        self.bus.wait(self.event)


class Marks:
    """Makes the stages that mark a place in a GPU's work, and those with which the host waits for it."""

    def __init__(self) -> None:
        self._events: dict[Device, Any] = {}
        self._unawaited: set[Device] = set()

    def place(self, gpu: Device) -> Executable:
        if gpu not in self._events:
            self._events[gpu] = bus_of(gpu).event()
        self._unawaited.add(gpu)
        return _Mark(bus_of(gpu), self._events[gpu])

    def waits(self) -> list[Executable]:
        gpus, self._unawaited = self._unawaited, set()
        return [_Wait(bus_of(gpu), self._events[gpu]) for gpu in gpus]
