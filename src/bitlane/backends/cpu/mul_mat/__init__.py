"""Kernels that read weights."""

from typing import Any

from bitlane.backends.cpu.device import Cpu
from bitlane.backends.kernel import Kernel
from bitlane.quants import BlockFormat, Packed
from bitlane.tensor import U8, Array, Tensor

KERNELS: tuple[Kernel[Any, Cpu], ...] = ()


def pack(device: Cpu, format: BlockFormat, blocks: Array) -> Packed:
    return Packed(device.upload(blocks).buffer, format, format.weights_shape(blocks.shape))


def unpack(device: Cpu, weight: Packed) -> Array:
    return device.download(Tensor.dense(weight.buffer, weight.blocks_shape, U8))
