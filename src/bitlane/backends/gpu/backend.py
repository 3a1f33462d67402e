"""A GPU with its kernels. Each driver derives from this."""

from bitlane.backends.gpu import copies, layers, mul_mat
from bitlane.backends.gpu.device import Gpu
from bitlane.quants import BlockFormat, Packed
from bitlane.tensor import Array


class GpuBackend(Gpu):
    kernels = (*copies.KERNELS, *mul_mat.KERNELS, *layers.KERNELS)

    def pack(self, format: BlockFormat, blocks: Array) -> Packed:
        return mul_mat.pack(self, format, blocks)

    def unpack(self, weight: Packed) -> Array:
        return mul_mat.unpack(self, weight)
