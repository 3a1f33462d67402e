"""A GPU as plans see it."""

import re
from dataclasses import dataclass
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from bitlane.backends.device import Device
from bitlane.backends.gpu.bus import Bus
from bitlane.backends.steps import Argument, Step
from bitlane.errors import BitlaneError
from bitlane.tensor import I32, Role, Tensor
from bitlane.tensor.dtypes import NATIVE_NAMES

WARP = 32
KIB = 1024
AMD = 0


@dataclass(frozen=True)
class Target:
    """All that a plan may know about a GPU."""

    arch: int  # 75 for NVIDIA's sm_75; AMD for any of AMD's
    multiprocessors: int
    shared_per_block: int  # bytes, static and dynamic together

    @property
    def has_bf16(self) -> bool:
        return self.arch != 75

    @property
    def has_mma(self) -> bool:
        """Without it, a warp multiplies matrices with shuffles and dot products."""
        return self.arch != AMD

    @property
    def has_warpgroups(self) -> bool:
        return self.arch == 90

    @property
    def has_dependent_launch(self) -> bool:
        return self.arch >= 90


SHARED_PER_BLOCK = {75: 64 * KIB, 80: 163 * KIB, 86: 99 * KIB, 89: 99 * KIB, 90: 227 * KIB, 120: 99 * KIB}
RDNA = re.compile(r"gfx(11[05]|120)\d")  # RDNA3, 3.5 and 4: waves of 32 lanes, and signed dot products
RDNA_SHARED_PER_BLOCK = 64 * KIB


def named_target(name: str, multiprocessors: int) -> Target:
    if RDNA.fullmatch(name):
        return Target(AMD, multiprocessors, RDNA_SHARED_PER_BLOCK)
    for arch, shared in SHARED_PER_BLOCK.items():
        if name == f"sm_{arch}":
            return Target(arch, multiprocessors, shared)
    nvidia = ", ".join(f"sm_{arch}" for arch in SHARED_PER_BLOCK)
    raise BitlaneError(f"unknown GPU target {name!r}; use one of {nvidia}, or RDNA3 to 4, such as gfx1151 or gfx1201")


class Instance(NamedTuple):
    """One compiled kernel."""

    source: str  # a file under kernels/gpu
    expression: str  # in namespace bitlane, such as "rms_norm<256, f32>"


@lru_cache(1024, typed=True)
def spelled(template: str, *constants: object) -> str:
    """Constants are template arguments: numbers, bools, dtypes, block formats, or C++ as text."""

    def text(constant: object) -> str:
        if isinstance(constant, bool):
            return str(constant).lower()
        return NATIVE_NAMES[constant] if isinstance(constant, np.dtype) else str(constant)

    return f"{template}<{', '.join(map(text, constants))}>" if constants else template


def instance(source: str, function: str, *constants: object) -> Instance:
    return Instance(source, spelled(function, *constants))


@dataclass(frozen=True, kw_only=True)
class Launch(Step):
    kernel: Instance
    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared: int  # dynamic shared memory, in bytes


def launch(
    kernel: Instance,
    grid: int | tuple[int, ...],
    block: int | tuple[int, ...],
    *arguments: Argument,
    shared: int = 0,
) -> Launch:
    def xyz(size: int | tuple[int, ...]) -> tuple[int, int, int]:
        x, y, z, *_ = (size, 1, 1) if isinstance(size, int) else (*size, 1, 1)
        return x, y, z

    return Launch(kernel=kernel, grid=xyz(grid), block=xyz(block), shared=shared, arguments=arguments)


@dataclass(frozen=True, kw_only=True)
class Gemm(Step):
    """A call of the vendor's BLAS."""

    out: Tensor
    weight: Tensor
    x: Tensor
    accumulate: bool


def gemm(out: Tensor, weight: Tensor, x: Tensor, *, accumulate: bool = False) -> Gemm:
    """out = x @ weight.T, or out += it, summed in float32.

    All have dense rows. x and weight have one float type, and out has that or float32.
    """
    return Gemm(out=out, weight=weight, x=x, accumulate=accumulate, arguments=(out, weight, x))


class Gpu(Device):
    is_gpu = True
    target: Target
    bus = Bus()

    def stream_read(self, source: Tensor) -> tuple[list[Step], Tensor]:
        threads, packs_per_thread, pack_bytes = 512, 16, 16
        blocks = source.nbytes // (threads * packs_per_thread * pack_bytes)
        sums = self.zeros((blocks * threads // WARP,), I32, Role.PORT)
        kernel = instance("stream_read.cu", "stream_read", threads, packs_per_thread)
        return [launch(kernel, blocks, threads, sums, source)], sums
