"""The `cuda` device: NVIDIA's driver API."""

from collections.abc import Sequence
from typing import Any

from cuda.bindings import driver as cu
from cuda.pathfinder import load_nvidia_dynamic_lib

from bitlane.backends import host
from bitlane.backends.gpu.binding import Binding
from bitlane.backends.gpu.blas import Blas
from bitlane.backends.gpu.device import Launch, Target, named_target
from bitlane.backends.gpu.driver import Driver, Launches
from bitlane.backends.gpu.nvrtc import Nvrtc
from bitlane.backends.steps import Locate, Step
from bitlane.errors import BitlaneError
from bitlane.tensor import Buffer, Shape

OLDEST_ARCH = 75
CUDA_MAJOR = cu.CUDA_VERSION // 1000  # 13, or 12 beside a CUDA 12 build of PyTorch

api = Binding(cu, "cu", "the CUDA driver reported {}; try again, or use --device cpu")


def device_count() -> int:
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError:
        raise BitlaneError("no NVIDIA driver was found; install one, or use --device cpu") from None
    if status:
        raise BitlaneError(f"no usable NVIDIA GPU was found ({status.name}); use --device cpu")
    if api.DriverGetVersion() // 1000 < CUDA_MAJOR:
        raise BitlaneError(f"the NVIDIA driver is too old for CUDA {CUDA_MAJOR}; get 580 or later, or use --device cpu")
    return int(api.DeviceGetCount())


class _Cublas(Blas):
    PREFIX, HANDLE_SUFFIX = "cublas", "_v2"
    AS_IS, TRANSPOSED, COMPUTE_32F, DEFAULT_ALGORITHM, NO_REDUCED_PRECISION_REDUCTION = 0, 1, 68, -1, 16

    def __init__(self, stream: int, workspace: Buffer | None) -> None:
        try:
            super().__init__(load_nvidia_dynamic_lib("cublas").abs_path, stream, workspace)
        except (RuntimeError, OSError):
            raise BitlaneError("large batches need cuBLAS, which was not found; install Bitlane's cuda extra") from None
        self._call("SetMathMode", self._handle, self.NO_REDUCED_PRECISION_REDUCTION)


class _Launches(Launches):
    def __init__(self, device: "Cuda", steps: Sequence[Step], locate: Locate) -> None:
        self._device, self._stream = device, -1
        shapes = {(step.grid, step.block, step.shared) for step in steps if isinstance(step, Launch)}
        self._configs = {shape: self._configure(*shape) for shape in shapes}
        super().__init__(device, steps, locate)

    def _geometry(self, step: Launch) -> Any:
        return self._configs[step.grid, step.block, step.shared]

    def _configure(self, grid: Shape, block: Shape, shared: int) -> Any:
        config = cu.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = grid
        config.blockDimX, config.blockDimY, config.blockDimZ = block
        config.sharedMemBytes = shared
        if self._device.target.has_dependent_launch:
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
                    api.check(returned)
        return None


class Cuda(Driver):
    api, blas_type, launches_type = api, _Cublas, _Launches
    relaxed_capture = cu.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED

    def __init__(self, name: str, index: int, plan_for: str = "") -> None:
        if index >= (count := device_count()):
            raise BitlaneError(f"there is no cuda:{index}: {count} found; `bitlane devices` lists them")
        handle = api.DeviceGet(index)

        def attribute(name: str) -> int:
            return int(api.DeviceGetAttribute(getattr(cu.CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}"), handle))

        arch = 10 * attribute("COMPUTE_CAPABILITY_MAJOR") + attribute("COMPUTE_CAPABILITY_MINOR")
        if arch < OLDEST_ARCH:
            raise BitlaneError(f"cuda:{index} is sm_{arch}, and sm_{OLDEST_ARCH} or later is needed; use --device cpu")
        own = Target(arch, attribute("MULTIPROCESSOR_COUNT"), attribute("MAX_SHARED_MEMORY_PER_BLOCK_OPTIN"))
        target = named_target(plan_for, own.multiprocessors) if plan_for else own
        model = api.DeviceGetName(128, handle).partition(b"\0")[0].decode()
        self.description = f"{model}, sm_{arch}, {api.DeviceTotalMem(handle) / 2**30:.0f} GiB"
        self.is_integrated = bool(attribute("INTEGRATED"))
        compiler = Nvrtc(arch, target.arch)  # before the context, which would hold memory on a GPU that we cannot use
        self.context = api.DevicePrimaryCtxRetain(handle)
        self.context_address = int(self.context)
        super().__init__(name, index, target, compiler)

    def __enter__(self) -> None:
        api.CtxPushCurrent(self.context)

    def __exit__(self, *error: object) -> None:
        cu.cuCtxPopCurrent()

    def free_memory(self) -> int:
        """An integrated GPU's driver leaves out the cached files, which give way."""
        return host.free_memory() if self.is_integrated else super().free_memory()

    def _load(self, binary: bytes) -> Any:
        function, attributes = super()._load(binary), cu.CUfunction_attribute
        with self:
            static = api.FuncGetAttribute(attributes.CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES, function)
            dynamic = self.target.shared_per_block - static
            api.FuncSetAttribute(function, attributes.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, dynamic)
        return function
