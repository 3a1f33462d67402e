"""A GPU with its kernels. Each driver derives from this."""

from abc import abstractmethod
from collections.abc import Iterable
from typing import Any

from bitlane.backends.device import Pack
from bitlane.backends.gpu import copies, layers, mul_mat
from bitlane.backends.gpu.compiler import LoadedKernels
from bitlane.backends.gpu.device import Gpu, Instance, Launch
from bitlane.backends.steps import Step
from bitlane.quants import BlockFormat, Packed
from bitlane.tensor import Array


def _instances(steps: Iterable[Step]) -> set[Instance]:
    return {step.kernel for step in steps if isinstance(step, Launch)}


class GpuBackend(Gpu):
    kernels = (*copies.KERNELS, *mul_mat.KERNELS, *layers.KERNELS)
    loaded: LoadedKernels[Any]

    @abstractmethod
    def launch_once(self, kernel: Instance, blocks: int, threads: int, parameter: bytes, stream: int | None) -> None:
        """Start a kernel of one parameter, with nothing linked."""

    def must_compile(self, steps: Iterable[Step]) -> bool:
        return not all(map(self.loaded.is_compiled, _instances(steps)))

    def compile(self, steps: Iterable[Step]) -> None:
        self.loaded.require(_instances(steps))

    def pack(self, format: BlockFormat, blocks: Array) -> Packed:
        return self.packer()(format, blocks)

    def packer(self) -> Pack:
        return mul_mat.Packer(self)

    def packed_bytes(self, weight: Packed) -> int:
        return mul_mat.tiles.packed_bytes(weight.format, weight.shape)

    def unpack(self, weight: Packed) -> Array:
        return mul_mat.unpack(self, weight)
