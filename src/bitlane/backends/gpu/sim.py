"""The `gpu-sim` device: the GPU's gates, plans and kernel source, compiled for the host."""

import ctypes
import math
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from bitlane import _executor
from bitlane._executor import instruction_sets
from bitlane.backends import native
from bitlane.backends.gpu.backend import GpuBackend
from bitlane.backends.gpu.compiler import Compiler, LoadedKernels
from bitlane.backends.gpu.device import Gemm, Instance, Launch, Target
from bitlane.backends.gpu.lookahead import with_lookahead
from bitlane.backends.host import default_threads
from bitlane.backends.signatures import Parameter, check_arguments, signature_of
from bitlane.backends.steps import Argument, Executable, Locate, Step
from bitlane.errors import BitlaneError
from bitlane.tensor import FLOATS

MULTIPROCESSORS = 3  # few and odd, so that persistent blocks loop and get unequal shares
GRID_LIMITS = (2**31 - 1, 65535, 65535)


class HostCompiler(Compiler):
    prelude = ("gpu/sim/cuda.h", "gpu/sim/amdgcn.h")

    def __init__(self, target: Target) -> None:
        compiler = shlex.split(os.environ.get("CXX", "c++"))
        self.command = [*compiler, "-std=c++20", "-O1", "-shared", "-fPIC", "-pipe", "-fvisibility=hidden"]
        self.command += ["-fno-strict-aliasing", "-fno-exceptions", "-DBL_SIM", f"-DBL_ARCH={target.arch}"]
        # A GPU faults on a misaligned access, so the simulation must too.
        self.command += ["-fsanitize=alignment", "-fsanitize-undefined-trap-on-error"]
        if "avx2" in instruction_sets():
            self.command += ["-mf16c", "-mfma"]
        try:
            version = subprocess.run([*compiler, "--version"], capture_output=True, check=True).stdout
        except (OSError, subprocess.CalledProcessError):
            raise BitlaneError("gpu-sim needs a C++ compiler; install one, or name it in CXX") from None
        self.identity = f"{version!r} {platform.machine()} {self.command}"

    def compile(self, kernel: Instance, files: list[str]) -> bytes:
        unit = "".join(f'#include "{file}"\n' for file in files)
        unit += f"using namespace bitlane;\nBL_SIM_ENTRY(bitlane::{kernel.expression})\n"
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "kernel.so")
            command = [*self.command, f"-I{native.KERNEL_SOURCES}", "-xc++", "-", "-o", str(output)]
            result = subprocess.run(command, input=unit, capture_output=True, text=True)
            if result.returncode:
                raise BitlaneError(f"cannot compile {kernel.expression}: {result.stderr}")
            return output.read_bytes()


class GpuSim(GpuBackend):
    def __init__(self, name: str, target: Target) -> None:
        super().__init__()
        self.name, self.target = name, target
        self.description = "the GPU kernels, built for the host; slow, for testing them"
        self._runtime = ctypes.CDLL(native.library("gpu_sim")._name, ctypes.RTLD_GLOBAL)
        self._threads = default_threads()
        self._signatures: dict[int, list[Parameter]] = {}  # by entry point
        self.loaded = LoadedKernels(HostCompiler(target), self._load)

    def _load(self, binary: bytes) -> int:
        with tempfile.NamedTemporaryFile(suffix=".so") as file:
            file.write(binary)
            file.flush()
            library = ctypes.CDLL(file.name)
        entry = native.entry_point(library, "kernel")
        self._signatures[entry] = signature_of(library, "kernel")
        return entry

    def link(self, steps: Sequence[Step], locate: Locate, *, replayed: bool = False) -> Executable:
        self.compile(steps)
        return native.link_on_host(map(self._call, with_lookahead(steps)), locate, self._threads)

    def launch_once(self, kernel: Instance, blocks: int, threads: int, parameter: bytes, stream: int | None) -> None:
        self.loaded.require((kernel,))
        words = [blocks, 1, 1, threads, 1, 1, 0, *memoryview(parameter).cast("Q")]
        _executor.Executable([(self.loaded[kernel], blocks, 0)], words, [], self._threads).run((), None)

    def _call(self, step: Step) -> tuple[int, int, Sequence[Argument]]:
        if isinstance(step, Gemm):
            matrices = [(m, m.strides[0], FLOATS.index(m.dtype)) for m in (step.out, step.weight, step.x)]
            tokens, (rows, k) = step.x.shape[0], step.weight.shape
            assert step.weight.dtype == step.x.dtype and step.out.dtype in (step.x.dtype, FLOATS[0])
            assert all(m.has_dense_rows and (m.shape[0] == 1 or m.step(0) >= m.shape[1]) for m, *_ in matrices)
            arguments: tuple[Argument, ...] = (*matrices, tokens, rows, k, step.accumulate)
            check_arguments("gemm", signature_of(self._runtime, "gemm"), arguments)
            return native.entry_point(self._runtime, "gemm"), tokens, arguments
        assert isinstance(step, Launch)
        assert step.shared <= self.target.shared_per_block, f"{step.kernel} takes too much shared memory"
        assert all(0 < size <= most for size, most in zip(step.grid, GRID_LIMITS, strict=True)), step.grid
        entry, geometry = self.loaded[step.kernel], (*step.grid, *step.block, step.shared)
        check_arguments(step.kernel.expression, self._signatures[entry], step.arguments, one_each=True)
        return entry, math.prod(step.grid), (geometry, *step.arguments)
