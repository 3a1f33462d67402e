"""The CPU with its kernels."""

from bitlane.backends.cpu import copies, layers, mul_mat
from bitlane.backends.cpu.device import Cpu
from bitlane.quants import BlockFormat, Packed
from bitlane.tensor import Array


class CpuBackend(Cpu):
    kernels = (*copies.KERNELS, *mul_mat.KERNELS, *layers.KERNELS)

    def pack(self, format: BlockFormat, blocks: Array) -> Packed:
        return mul_mat.pack(self, format, blocks)

    def packed_bytes(self, weight: Packed) -> int:
        return mul_mat.packing.packed_bytes(self, weight.format, weight.shape)

    def unpack(self, weight: Packed) -> Array:
        return mul_mat.unpack(self, weight)
