"""The bus of a real GPU."""

import ctypes
import mmap
import weakref
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from bitlane.backends.device import Device
from bitlane.backends.gpu.binding import Owner
from bitlane.backends.gpu.bus import Bus, Lane
from bitlane.errors import OutOfMemory
from bitlane.tensor import Buffer, Role

if TYPE_CHECKING:
    from bitlane.backends.gpu.driver import Driver

# The vendors' headers agree on these.
PORTABLE_AND_MAPPED, NO_TIMING = 1 | 2, 2
REMEDY = "free some memory, or pin none with --no-op-offload (op_offload=False)"


class _Pin:
    """Owns pinned memory, which goes back only when the GPU has done with it."""

    def __init__(self, bus: "DriverBus", release: str, address: int, memory: object = None) -> None:
        def finalize(_memory: object) -> None:
            with bus.gpu:
                for stream in bus.streams.values():
                    bus.gpu.api.unchecked("StreamSynchronize")(stream)
                bus.gpu.api.unchecked(release)(address)

        weakref.finalize(self, finalize, memory).atexit = False


class DriverBus(Bus):
    def __init__(self, gpu: "Driver", copies: int) -> None:
        self.gpu, self._api = gpu, gpu.api
        self.streams = {Lane.KERNELS: gpu.stream, Lane.COPIES: copies}

    def _pinning(self, host: Device, nbytes: int, function: str, *arguments: int) -> Any:
        """Systems differ in the status that they give for a limit."""
        with self.gpu:
            returned = self._api.unchecked(function)(*arguments, nbytes, PORTABLE_AND_MAPPED)
        if returned[0]:
            raise OutOfMemory(f"{host} (pinned)", nbytes, 0, REMEDY)
        return self._api.check(returned)

    def allocate(self, host: Device, nbytes: int) -> Buffer:
        address = int(self._pinning(host, max(nbytes, 1), "MemHostAlloc"))
        ctypes.memset(address, 0, nbytes)
        return Buffer(nbytes, Role.PORT, host.name, address, _Pin(self, "MemFreeHost", address))

    def pin(self, host: Device, weight: Buffer) -> Buffer:
        if not isinstance(weight.owner, mmap.mmap):  # it shares its pages, and a page cannot be pinned twice
            moved = self.allocate(host, weight.nbytes)
            ctypes.memmove(moved.address, weight.address, weight.nbytes)
            return replace(moved, role=weight.role)
        self._pinning(host, weight.nbytes, "MemHostRegister", weight.address)
        return replace(weight, owner=_Pin(self, "MemHostUnregister", weight.address, weight.owner))

    def reach(self, pinned: Buffer) -> int | None:
        if not isinstance(pinned.owner, _Pin):
            return None
        with self.gpu:
            return int(self._api.MemHostGetDevicePointer(pinned.address, 0))

    def copy(self, address: int, source: Buffer) -> None:
        with self.gpu:
            self._api.MemcpyHtoDAsync(address, source.address, source.nbytes, self.streams[Lane.COPIES])

    def event(self) -> Owner:
        with self.gpu:
            return Owner(self.gpu, "EventDestroy", self._api.EventCreate(NO_TIMING))

    def record(self, event: Owner, lane: Lane) -> None:
        with self.gpu:
            self._api.EventRecord(event.handle, self.streams[lane])

    def hold(self, lane: Lane, event: Owner) -> None:
        with self.gpu:
            self._api.StreamWaitEvent(self.streams[lane], event.handle, 0)

    def wait(self, event: Owner) -> None:
        with self.gpu:
            self._api.EventSynchronize(event.handle)
