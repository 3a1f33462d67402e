"""The CPU with its kernels."""

from bitlane.backends.cpu import copies, layers, mul_mat
from bitlane.backends.cpu.device import Cpu
from bitlane.quants import BlockFormat, Packed
from bitlane.tensor import Array, Buffer


class CpuBackend(Cpu):
    kernels = (*copies.KERNELS, *mul_mat.KERNELS, *layers.KERNELS)

    def pack(self, format: BlockFormat, blocks: Array) -> Packed:
        return mul_mat.pack(self, format, blocks)

    def packed_bytes(self, weight: Packed) -> int:
        return mul_mat.packing.packed_bytes(self, weight)

    def widened_bytes(self, weight: Packed) -> int:
        return mul_mat.packing.widened_bytes(self, weight)

    def widen(self, weight: Packed) -> Buffer:
        return mul_mat.packing.widen(self, weight)

    def unpack(self, weight: Packed) -> Array:
        return mul_mat.unpack(self, weight)
