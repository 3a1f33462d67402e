"""What the `cuda` and `hip` devices share: memory, streams, graphs and the arguments of launches."""

import ctypes
import threading
from abc import ABC, abstractmethod
from array import array
from collections.abc import Callable, Sequence
from itertools import pairwise, zip_longest
from typing import Any

from bitlane._executor import address_of
from bitlane.backends.gpu.backend import GpuBackend
from bitlane.backends.gpu.binding import Binding, Owner
from bitlane.backends.gpu.blas import WORKSPACE_BYTES, Blas
from bitlane.backends.gpu.compiler import Compiler, LoadedKernels
from bitlane.backends.gpu.device import Gemm, Instance, Launch, Target
from bitlane.backends.gpu.lookahead import with_lookahead
from bitlane.backends.gpu.pinned import DriverBus
from bitlane.backends.steps import Executable, Locate, Step, Words
from bitlane.errors import OutOfMemory
from bitlane.tensor import Array, Buffer, Role, round_up

# The vendors' headers agree on these.
OUT_OF_MEMORY, NON_BLOCKING_STREAM, EXTERNAL_EVENT = 2, 1, 1
MIB = 1 << 20
PAGE_BYTES = 2 * MIB  # an allocation of over half a page gets whole ones
# What a driver takes when a GPU is opened. Each thread that could run has a stack.
CONTEXT_BYTES, CONTEXT_BYTES_EACH_MULTIPROCESSOR = 256 * MIB, 5 * MIB // 2


class Driver(GpuBackend):
    shares_host_memory = False
    api: Binding
    bus: DriverBus
    relaxed_capture: Any
    blas_type: Callable[[int, Buffer | None], Blas]
    launches_type: Callable[[Any, Sequence[Step], Locate], "Launches"]

    def __init__(self, name: str, index: int, target: Target, compiler: Compiler) -> None:
        super().__init__()
        self.name, self.index, self.target = name, index, target
        with self:
            self.stream = int(self.api.StreamCreate(NON_BLOCKING_STREAM))
            # Graphs are recorded on a stream of their own, so that other threads' work is not caught in them.
            self._recording_stream = int(self.api.StreamCreate(NON_BLOCKING_STREAM))
            self.bus = DriverBus(self, int(self.api.StreamCreate(NON_BLOCKING_STREAM)))
        self._recording = threading.Lock()
        self._blas: dict[int | None, Blas] = {}
        self._images: list[bytes] = []  # a HIP module points into the one that it was loaded from
        self.loaded = LoadedKernels(compiler, self._load)

    @abstractmethod
    def __enter__(self) -> None:
        """Make this GPU current for a while, and leave the caller's own choice as it was."""

    @abstractmethod
    def __exit__(self, *error: object) -> None: ...

    def _load(self, binary: bytes) -> Any:
        symbol, _, code = binary.partition(b"\0")
        self._images.append(code)
        with self:
            return self.api.ModuleGetFunction(self.api.ModuleLoadData(code), symbol)

    def free_memory(self) -> int:
        with self:
            return int(self.api.MemGetInfo()[0])

    @property
    def opening_bytes(self) -> int:
        return CONTEXT_BYTES + CONTEXT_BYTES_EACH_MULTIPROCESSOR * self.target.multiprocessors

    def footprint(self, nbytes: int) -> int:
        return round_up(nbytes, PAGE_BYTES) if 2 * nbytes > PAGE_BYTES else nbytes

    def allocate(self, nbytes: int, role: Role) -> Buffer:
        with self:
            returned = self.api.unchecked("MemAlloc")(max(nbytes, 1))
            if returned[0] == OUT_OF_MEMORY:
                raise OutOfMemory(self.name, nbytes, self.free_memory())
            address = int(self.api.check(returned))
            owner = Owner(self, "MemFree", address)
            self.api.MemsetD8Async(address, 0, nbytes, self.stream)
        return Buffer(nbytes, role, self.name, address, owner)

    def write(self, address: int, source: Array) -> None:
        self.bus.write(address, source)

    def write_joined(self, address: int, pieces: Sequence[bytes | memoryview]) -> None:
        if not self.bus.write_joined(address, pieces):
            super().write_joined(address, pieces)

    def read(self, address: int, out: Array) -> None:
        with self:
            self.api.MemcpyDtoHAsync(address_of(out), address, out.nbytes, self.stream)
            self.api.StreamSynchronize(self.stream)

    def synchronize(self) -> None:
        with self:
            self.api.StreamSynchronize(self.stream)

    def blas(self, stream: int) -> Blas:
        """Callers' streams share a handle, as none can be made while a caller records a graph on a new stream."""
        ours = stream if stream in (self.stream, self._recording_stream) else None
        if ours not in self._blas:
            self._blas[ours] = self.blas_type(stream, self.allocate(WORKSPACE_BYTES, Role.PORT) if ours else None)
        return self._blas[ours]

    def link(self, steps: Sequence[Step], locate: Locate, *, replayed: bool = False) -> Executable:
        self.compile(steps)
        launches = self.launches_type(self, with_lookahead(steps), locate)
        return self._recorded(steps, lambda stream: launches.run((), stream)) if replayed else launches

    def launch_once(self, kernel: Instance, blocks: int, threads: int, parameter: bytes, stream: int | None) -> None:
        self.loaded.require((kernel,))
        pointer, stream = ctypes.c_char_p(parameter), self.stream if stream is None else stream
        geometry = blocks, 1, 1, threads, 1, 1, 0
        with self:
            self.api.LaunchKernel(self.loaded[kernel], *geometry, stream, ctypes.addressof(pointer), 0)

    def time_each(self, groups: Sequence[Sequence[Step]], locate: Locate) -> list[float]:
        """With events inside one graph, so that the host's pace does not show."""
        executables = [self.link(steps, locate) for steps in groups]
        with self:
            events = [self.api.EventCreate(0) for _ in range(len(groups) + 1)]

            def enqueue(stream: int) -> None:
                for event, executable in zip_longest(events, executables):
                    self.api.EventRecordWithFlags(event, stream, EXTERNAL_EVENT)
                    if executable:
                        executable.run((), stream)

            graph = self._recorded([step for steps in groups for step in steps], enqueue)
            graph.run((), None)
            self.synchronize()
            seconds = [self.api.EventElapsedTime(*pair) / 1e3 for pair in pairwise(events)]
            for event in events:
                self.api.EventDestroy(event)
        return seconds

    def _recorded(self, steps: Sequence[Step], enqueue: Callable[[int], None]) -> Executable:
        stream = self._recording_stream
        with self._recording, self:
            if any(isinstance(step, Gemm) for step in steps):
                self.blas(stream)
            self.api.StreamBeginCapture(stream, self.relaxed_capture)
            try:
                enqueue(stream)
            finally:
                ended = self.api.unchecked("StreamEndCapture")(stream)
            graph = self.api.check(ended)
            replay = _Replay(self, self.api.GraphInstantiate(graph, 0))
            self.api.GraphDestroy(graph)
        return replay


class _Replay(Owner):
    def __init__(self, device: Driver, graph: Any) -> None:
        super().__init__(device, "GraphExecDestroy", graph)
        self._device, self._graph = device, graph

    def run(self, addresses: Sequence[int], stream: int | None) -> None:
        with self._device:
            self._device.api.GraphLaunch(self._graph, self._device.stream)


class Launches(ABC):
    """Steps with their arguments laid out once. A run patches the caller's addresses in."""

    def __init__(self, device: Driver, steps: Sequence[Step], locate: Locate) -> None:
        self._lock = threading.Lock()
        words = Words(locate)
        firsts = [[words.append(argument) for argument in step.arguments] for step in steps]
        self._words = memoryview(array("Q", words.values)).cast("B").cast("q")  # an offset may be negative
        self._relocations = [(word, self._words[word], slot) for word, slot in words.relocations]
        base = address_of(self._words)
        self._pointers = [(ctypes.c_void_p * len(first))(*(base + 8 * word for word in first)) for first in firsts]
        # A launch's geometry, function and parameters; or None, a Gemm and the words of its matrices.
        self._calls: list[tuple[Any, Any, Any]] = [
            (self._geometry(step), device.loaded[step.kernel], ctypes.addressof(pointers))
            if isinstance(step, Launch)
            else (None, step, first)
            for step, first, pointers in zip(steps, firsts, self._pointers, strict=True)
        ]

    @abstractmethod
    def _geometry(self, step: Launch) -> Any:
        """As the vendor's launch takes it."""

    @abstractmethod
    def run(self, addresses: Sequence[int], stream: int | None) -> None: ...
