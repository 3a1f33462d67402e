"""The `cuda` device: NVIDIA's driver API."""

import ctypes
import threading
import weakref
from array import array
from collections.abc import Callable, Sequence
from itertools import pairwise, zip_longest
from typing import Any

from cuda.bindings import driver as cu

from bitlane._executor import address_of
from bitlane.backends.gpu.backend import GpuBackend
from bitlane.backends.gpu.compiler import LoadedKernels
from bitlane.backends.gpu.cublas import WORKSPACE_BYTES, Cublas
from bitlane.backends.gpu.device import Gemm, Launch, Target, named_target
from bitlane.backends.gpu.nvrtc import Nvrtc
from bitlane.backends.steps import Executable, Locate, Step, Words
from bitlane.errors import BitlaneError, OutOfMemory
from bitlane.tensor import Array, Buffer, Role, Shape

OLDEST_ARCH, DEPENDENT_LAUNCH_ARCH = 75, 90
CUDA_MAJOR = cu.CUDA_VERSION // 1000  # 13, or 12 beside a CUDA 12 build of PyTorch
Attribute = cu.CUdevice_attribute


def check(returned: tuple[Any, ...]) -> Any:
    if returned[0]:
        raise BitlaneError(f"the CUDA driver reported {returned[0].name}; try again, or use --device cpu")
    return returned[1] if len(returned) == 2 else returned[1:]


def device_count() -> int:
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError:
        raise BitlaneError("no NVIDIA driver was found; install one, or use --device cpu") from None
    if status:
        raise BitlaneError(f"no usable NVIDIA GPU was found ({status.name}); use --device cpu")
    if check(cu.cuDriverGetVersion()) // 1000 < CUDA_MAJOR:
        raise BitlaneError(f"the NVIDIA driver is too old for CUDA {CUDA_MAJOR}; get 580 or later, or use --device cpu")
    return int(check(cu.cuDeviceGetCount()))


class Cuda(GpuBackend):
    shares_host_memory = False

    def __init__(self, name: str, index: int, plan_for: str = "") -> None:
        super().__init__()
        if index >= (count := device_count()):
            raise BitlaneError(f"there is no cuda:{index}: {count} found; `bitlane devices` lists them")
        handle = check(cu.cuDeviceGet(index))

        def attribute(name: str) -> int:
            return int(check(cu.cuDeviceGetAttribute(getattr(Attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle)))

        arch = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        if arch < OLDEST_ARCH:
            raise BitlaneError(f"cuda:{index} is sm_{arch}, and sm_{OLDEST_ARCH} or later is needed; use --device cpu")
        own = Target(arch, attribute("MULTIPROCESSOR_COUNT"), attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        self.name, self.index = name, index
        self.target = named_target(plan_for, own.multiprocessors) if plan_for else own
        model = check(cu.cuDeviceGetName(128, handle)).partition(b"\0")[0].decode()
        self.description = f"{model}, sm_{arch}, {check(cu.cuDeviceTotalMem(handle)) / 2**30:.0f} GiB"
        self.context = check(cu.cuDevicePrimaryCtxRetain(handle))
        self.context_address = int(self.context)
        with self:
            self.stream = int(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
            # Graphs are recorded on a stream of their own, so that other threads' work is not caught in them.
            self._recording_stream = int(check(cu.cuStreamCreate(cu.CUstream_flags.CU_STREAM_NON_BLOCKING)))
        self._recording = threading.Lock()
        self._blas: dict[int | None, Cublas] = {}
        self.loaded = LoadedKernels(Nvrtc(arch, self.target.arch), self._load)

    def __enter__(self) -> None:
        """Make this GPU current for a while, and leave the caller's own choice as it was."""
        check(cu.cuCtxPushCurrent(self.context))

    def __exit__(self, *error: object) -> None:
        cu.cuCtxPopCurrent()

    def _load(self, binary: bytes) -> Any:
        symbol, _, cubin = binary.partition(b"\0")
        attributes = cu.CUfunction_attribute
        with self:
            function = check(cu.cuModuleGetFunction(check(cu.cuModuleLoadData(cubin)), symbol))
            static = check(cu.cuFuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function))
            dynamic = self.target.shared_per_block - static
            check(cu.cuFuncSetAttribute(function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic))
        return function

    def free_memory(self) -> int:
        with self:
            return int(check(cu.cuMemGetInfo())[0])

    def allocate(self, nbytes: int, role: Role) -> Buffer:
        with self:
            returned = cu.cuMemAlloc(max(nbytes, 1))
            if returned[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
                raise OutOfMemory(self.name, nbytes, self.free_memory())
            address = int(check(returned))
            owner = _Owner(self, cu.cuMemFree, address)
            check(cu.cuMemsetD8Async(address, 0, nbytes, self.stream))
        return Buffer(nbytes, role, self.name, address, owner)

    def write(self, address: int, source: Array) -> None:
        # The driver stages pageable memory before it returns, so the array is free to change.
        with self:
            check(cu.cuMemcpyHtoDAsync(address, address_of(source), source.nbytes, self.stream))

    def read(self, address: int, out: Array) -> None:
        with self:
            check(cu.cuMemcpyDtoHAsync(address_of(out), address, out.nbytes, self.stream))
            check(cu.cuStreamSynchronize(self.stream))

    def duplicate(self, address: int, source_address: int, nbytes: int) -> None:
        with self:
            check(cu.cuMemcpyDtoDAsync(address, source_address, nbytes, self.stream))

    def clear(self, address: int, nbytes: int) -> None:
        with self:
            check(cu.cuMemsetD8Async(address, 0, nbytes, self.stream))

    def synchronize(self) -> None:
        with self:
            check(cu.cuStreamSynchronize(self.stream))

    def blas(self, stream: int) -> Cublas:
        """Callers' streams share a handle, as none can be made while a caller records a graph on a new stream."""
        ours = stream if stream in (self.stream, self._recording_stream) else None
        if ours not in self._blas:
            self._blas[ours] = Cublas(stream, self.allocate(WORKSPACE_BYTES, Role.PORT) if ours else None)
        return self._blas[ours]

    def link(self, steps: Sequence[Step], locate: Locate, *, replayed: bool = False) -> Executable:
        self.compile(steps)
        launches = _Launches(self, steps, locate)
        return self._recorded(steps, lambda stream: launches.run((), stream)) if replayed else launches

    def time_each(self, groups: Sequence[Sequence[Step]], locate: Locate) -> list[float]:
        """With events inside one graph, so that the host's pace does not show."""
        executables = [self.link(steps, locate) for steps in groups]
        with self:
            events = [check(cu.cuEventCreate(0)) for _ in range(len(groups) + 1)]

            def enqueue(stream: int) -> None:
                for event, executable in zip_longest(events, executables):
                    check(cu.cuEventRecordWithFlags(event, stream, cu.CUevent_record_flags.CU_EVENT_RECORD_EXTERNAL))
                    if executable:
                        executable.run((), stream)

            graph = self._recorded([step for steps in groups for step in steps], enqueue)
            graph.run((), None)
            self.synchronize()
            seconds = [check(cu.cuEventElapsedTime(*pair)) / 1e3 for pair in pairwise(events)]
            for event in events:
                check(cu.cuEventDestroy(event))
        return seconds

    def _recorded(self, steps: Sequence[Step], enqueue: Callable[[int], None]) -> Executable:
        stream = self._recording_stream
        with self._recording, self:
            if any(isinstance(step, Gemm) for step in steps):
                self.blas(stream)
            check(cu.cuStreamBeginCapture(stream, cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
            try:
                enqueue(stream)
            finally:
                ended = cu.cuStreamEndCapture(stream)
            graph = check(ended)
            replay = _Replay(self, check(cu.cuGraphInstantiate(graph, 0)))
            check(cu.cuGraphDestroy(graph))
        return replay


class _Owner:
    """Gives a handle back to the driver when it is dropped."""

    def __init__(self, device: Cuda, release: Any, handle: Any) -> None:
        def finalize() -> None:
            with device:
                release(handle)

        weakref.finalize(self, finalize).atexit = False


class _Replay(_Owner):
    def __init__(self, device: Cuda, graph: Any) -> None:
        super().__init__(device, cu.cuGraphExecDestroy, graph)
        self._device, self._graph = device, graph

    def run(self, addresses: Sequence[int], stream: int | None) -> None:
        with self._device:
            check(cu.cuGraphLaunch(self._graph, self._device.stream))


class _Launches:
    """Steps with their arguments laid out once. A run patches the caller's addresses in."""

    def __init__(self, device: Cuda, steps: Sequence[Step], locate: Locate) -> None:
        self._device, self._lock, self._stream = device, threading.Lock(), -1
        words = Words(locate)
        firsts = [[words.append(argument) for argument in step.arguments] for step in steps]
        self._words = memoryview(array("Q", words.values)).cast("B").cast("q")  # an offset may be negative
        self._relocations = [(word, self._words[word], slot) for word, slot in words.relocations]
        base = address_of(self._words)
        self._pointers = [(ctypes.c_void_p * len(first))(*(base + 8 * word for word in first)) for first in firsts]
        shapes = {(step.grid, step.block, step.shared) for step in steps if isinstance(step, Launch)}
        self._configs = {shape: self._configure(*shape) for shape in shapes}
        self._calls: list[tuple[Any, Any, Any]] = [
            (self._configs[step.grid, step.block, step.shared], device.loaded[step.kernel], ctypes.addressof(pointers))
            if isinstance(step, Launch)
            else (None, step, first)
            for step, first, pointers in zip(steps, firsts, self._pointers, strict=True)
        ]

    def _configure(self, grid: Shape, block: Shape, shared: int) -> Any:
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = block
        config.sharedMemBytes = shared
        if self._device.target.arch >= DEPENDENT_LAUNCH_ARCH:
            overlap = cu.CUlaunchAttribute()
            overlap.id = cu.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            overlap.value.programmaticStreamSerializationAllowed = 1
            config.attrs, config.numAttrs = [overlap], 1
        return config

    def run(self, addresses: Sequence[int], stream: int | None) -> None:
        """This is most of an eager call's cost, so it makes no call that it can avoid."""
        device, words = self._device, self._words
        if int(cu.cuCtxGetCurrent()[1]) != device.context_address:
            with device:
                return self.run(addresses, stream)
        if stream is None:
            stream = device.stream
        with self._lock:
            if stream != self._stream:
                for config in self._configs.values():
                    config.hStream = stream
                self._stream = stream
            for word, offset, slot in self._relocations:
                words[word] = offset + addresses[slot]
            for config, function, arguments in self._calls:
                if config is None:
                    device.blas(stream).run(function, stream, *(words[word] for word in arguments))
                elif (returned := cu.cuLaunchKernelEx(config, function, arguments, 0))[0]:
                    check(returned)
        return None
