"""Brings the first words of a port to the host."""

import ctypes
from contextlib import suppress
from dataclasses import replace

import numpy as np

from bitlane.backends import Device
from bitlane.backends.gpu.bus import Lane
from bitlane.backends.steps import Location
from bitlane.errors import OutOfMemory
from bitlane.graph.crossings import bus_of
from bitlane.graph.select import copy_steps
from bitlane.tensor import I32, Tensor


class Mailbox:
    def __init__(self, device: Device, port: Tensor, count: int) -> None:
        self._device, self._port, self._words = device, port, np.empty(count, I32)

    def post(self) -> None:
        """Ask for the words as they are after the work that was started before."""
        self._device.read(self._port.buffer.address, self._words)

    def collect(self) -> list[int]:
        return list(self._words.tolist())


class _PinnedMailbox(Mailbox):
    """The GPU may be given more work before `collect`. A kernel stores the words, as the copy engine would stall it."""

    def __init__(self, gpu: Device, port: Tensor, count: int, host: Device) -> None:
        self._bus, source = bus_of(gpu), replace(port.buffer, nbytes=count * I32.itemsize)
        self._pinned, self._stored = self._bus.allocate(host, source.nbytes), self._bus.event()
        self._store = gpu.link(copy_steps(gpu, self._pinned, source), lambda buffer: Location(buffer.address))
        self._words = np.ctypeslib.as_array((ctypes.c_int32 * count).from_address(self._pinned.address))

    def post(self) -> None:
        self._store.run((), None)
        self._bus.record(self._stored, Lane.KERNELS)

    def collect(self) -> list[int]:
        self._bus.wait(self._stored)
        return super().collect()


def mailbox(device: Device, port: Tensor, count: int, host: Device) -> Mailbox:
    if device.is_gpu:
        with suppress(OutOfMemory):  # where nothing may be pinned
            return _PinnedMailbox(device, port, count, host)
    return Mailbox(device, port, count)
