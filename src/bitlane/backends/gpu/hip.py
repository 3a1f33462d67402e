"""The `hip` device: AMD's runtime API. It has not run on hardware; docs/amd.md says what was checked instead."""

import os
import threading
from collections.abc import Sequence

from hip import hip
from rocm.bindings.util.paths import get_library_path

from bitlane.backends.gpu.binding import Binding
from bitlane.backends.gpu.blas import Blas
from bitlane.backends.gpu.device import AMD, RDNA, WARP, Launch, Target
from bitlane.backends.gpu.driver import Driver, Launches
from bitlane.backends.gpu.hiprtc import Hiprtc
from bitlane.backends.steps import Locate, Step
from bitlane.errors import BitlaneError
from bitlane.tensor import Array, Buffer

OLDEST_RUNTIME = 70_000_000  # before 7.0, hipblasGemmEx numbered its types otherwise

api = Binding(
    hip,
    "hip",
    "the HIP runtime reported {}; try again, or use --device cpu",
    EventCreate="EventCreateWithFlags",
    GraphInstantiate="GraphInstantiateWithFlags",
    LaunchKernel="ModuleLaunchKernel",
    MemAlloc="Malloc",
    MemFree="Free",
    MemFreeHost="HostFree",
    MemHostAlloc="HostMalloc",
    MemHostGetDevicePointer="HostGetDevicePointer",
    MemHostRegister="HostRegister",
    MemHostUnregister="HostUnregister",
    StreamCreate="StreamCreateWithFlags",
)


def device_count() -> int:
    try:
        status, count = hip.hipGetDeviceCount()
    except RuntimeError:
        raise BitlaneError("no AMD GPU was found, as ROCm is not installed; install it, or use --device cpu") from None
    if status:
        raise BitlaneError(f"no AMD GPU was found ({status.name}); use --device cpu")
    if api.RuntimeGetVersion() < OLDEST_RUNTIME:
        raise BitlaneError("ROCm is too old; install 7.0 or later, or use --device cpu")
    return int(count)


class _Hipblas(Blas):
    PREFIX = "hipblas"
    AS_IS, TRANSPOSED, COMPUTE_32F, DEFAULT_ALGORITHM = 111, 112, 2, 160

    def __init__(self, stream: int, workspace: Buffer | None) -> None:
        try:
            super().__init__(os.fsdecode(get_library_path("hipblas")), stream, workspace)
        except OSError:
            raise BitlaneError("large batches need hipBLAS, which was not found; install ROCm's hipblas") from None


class _Launches(Launches):
    def __init__(self, device: Driver, steps: Sequence[Step], locate: Locate) -> None:
        super().__init__(device, steps, locate)
        self._device = device

    def _geometry(self, step: Launch) -> tuple[int, ...]:
        return *step.grid, *step.block, step.shared

    def run(self, addresses: Sequence[int], stream: int | None) -> None:
        device, words = self._device, self._words
        if stream is None:
            stream = device.stream
        with self._lock, device:
            for word, offset, slot in self._relocations:
                words[word] = offset + addresses[slot]
            for geometry, function, arguments in self._calls:
                if geometry is None:
                    device.blas(stream).run(function, stream, *(words[word] for word in arguments))
                else:
                    api.LaunchKernel(function, *geometry, stream, arguments, None)


class _Choices(threading.local):
    """The GPUs that a thread goes back to. HIP has deprecated its own stack of contexts."""

    def __init__(self) -> None:
        self.earlier: list[int] = []


class Hip(Driver):
    api, blas_type, launches_type = api, _Hipblas, _Launches
    relaxed_capture = hip.hipStreamCaptureMode.hipStreamCaptureModeRelaxed

    def __init__(self, name: str, index: int) -> None:
        if index >= (count := device_count()):
            raise BitlaneError(f"there is no hip:{index}: {count} found; `bitlane devices` lists them")
        gpu = api.GetDeviceProperties(index)
        arch = gpu.gcnArchName.partition(":")[0]
        if not RDNA.fullmatch(arch) or gpu.warpSize != WARP:
            raise BitlaneError(
                f"hip:{index} is {arch} with waves of {gpu.warpSize}, and RDNA3, 3.5 or 4 with waves of {WARP} is "
                "needed; use --device cpu"
            )
        self.description = f"{gpu.name}, {arch}, {gpu.totalGlobalMem / 2**30:.0f} GiB"
        self.is_integrated, self._choices = bool(gpu.integrated), _Choices()
        super().__init__(name, index, Target(AMD, gpu.multiProcessorCount, gpu.sharedMemPerBlock), Hiprtc(arch))

    def __enter__(self) -> None:
        earlier = api.GetDevice()
        api.SetDevice(self.index)
        self._choices.earlier.append(earlier)

    def __exit__(self, *error: object) -> None:
        hip.hipSetDevice(self._choices.earlier.pop())

    def write(self, address: int, source: Array) -> None:
        """HIP does not promise to be done with pageable memory when it returns."""
        super().write(address, source)
        self.synchronize()
