"""The bus of a real GPU."""

import ctypes
import mmap
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any

from bitlane._executor import address_of
from bitlane.backends.device import Device
from bitlane.backends.gpu.binding import Owner
from bitlane.backends.gpu.bus import Bus, Lane
from bitlane.errors import OutOfMemory
from bitlane.tensor import Array, Buffer, Role

if TYPE_CHECKING:
    from bitlane.backends.gpu.driver import Driver

# The vendors' headers agree on these.
PORTABLE_AND_MAPPED, NO_TIMING = 1 | 2, 2
REMEDY = "free some memory, or pin no weights with --no-op-offload (op_offload=False)"
TRAYS, TRAY_BYTES = 8, 8 << 20
MOST_UNSTAGED_BYTES = 64 << 10  # which a driver takes along in its commands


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
        # Pinned memory that writes pass through, each piece with the event of its latest copy. It is made when needed.
        self._trays = SimpleQueue[tuple[Buffer, Owner] | None]()
        for _ in range(TRAYS):
            self._trays.put(None)

    def _pinning(self, host: str, nbytes: int, function: str, *arguments: int) -> Any:
        """Systems differ in the status that they give for a limit."""
        with self.gpu:
            returned = self._api.unchecked(function)(*arguments, nbytes, PORTABLE_AND_MAPPED)
        if returned[0]:
            raise OutOfMemory(f"{host} (pinned)", nbytes, 0, REMEDY)
        return self._api.check(returned)

    def allocate(self, host: Device, nbytes: int) -> Buffer:
        memory = self._allocate(host.name, nbytes)
        ctypes.memset(memory.address, 0, nbytes)
        return memory

    def _allocate(self, host: str, nbytes: int) -> Buffer:
        address = int(self._pinning(host, max(nbytes, 1), "MemHostAlloc"))
        return Buffer(nbytes, Role.PORT, host, address, _Pin(self, "MemFreeHost", address))

    def write(self, address: int, source: Array) -> None:
        """The driver would stage a large array itself, but on one thread, and only after all earlier work."""
        start, done = address_of(source), 0
        with suppress(OutOfMemory):
            while (size := min(TRAY_BYTES, source.nbytes - done)) > MOST_UNSTAGED_BYTES:
                with self._tray(address + done, size) as tray:
                    ctypes.memmove(tray, start + done, size)
                done += size
        if done < source.nbytes:
            self._start_copy(address + done, start + done, source.nbytes - done, Lane.KERNELS)

    def write_joined(self, address: int, pieces: Sequence[bytes | memoryview]) -> bool:
        """Returns whether a tray took them."""
        if MOST_UNSTAGED_BYTES < (size := sum(map(len, pieces))) <= TRAY_BYTES:
            with suppress(OutOfMemory), self._tray(address, size) as tray:
                rest = memoryview((ctypes.c_char * size).from_address(tray)).cast("B")
                for piece in pieces:
                    rest[: len(piece)], rest = piece, rest[len(piece) :]
                return True
        return False

    @contextmanager
    def _tray(self, address: int, nbytes: int) -> Iterator[int]:
        """Yields where to put the bytes, and then starts copying them."""
        tray = self._trays.get()
        try:
            if tray:
                self.wait(tray[1])
            memory, emptied = tray or (self._allocate("cpu", TRAY_BYTES), self.event())
            yield memory.address
            self._start_copy(address, memory.address, nbytes, Lane.KERNELS)
            self.record(emptied, Lane.KERNELS)
            tray = memory, emptied
        finally:
            self._trays.put(tray)

    def pin(self, host: Device, weight: Buffer) -> Buffer:
        if not isinstance(weight.owner, mmap.mmap):  # it shares its pages, and a page cannot be pinned twice
            moved = self.allocate(host, weight.nbytes)
            ctypes.memmove(moved.address, weight.address, weight.nbytes)
            return replace(moved, role=weight.role)
        self._pinning(host.name, weight.nbytes, "MemHostRegister", weight.address)
        return replace(weight, owner=_Pin(self, "MemHostUnregister", weight.address, weight.owner))

    def reach(self, pinned: Buffer) -> int | None:
        if not isinstance(pinned.owner, _Pin):
            return None
        with self.gpu:
            return int(self._api.MemHostGetDevicePointer(pinned.address, 0))

    def copy(self, address: int, source: Buffer) -> None:
        self._start_copy(address, source.address, source.nbytes, Lane.COPIES)

    def _start_copy(self, address: int, source: int, nbytes: int, lane: Lane) -> None:
        with self.gpu:
            self._api.MemcpyHtoDAsync(address, source, nbytes, self.streams[lane])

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
