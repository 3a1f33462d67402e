"""Kernels that read weights."""

from typing import Any

from bitlane.backends.gpu.device import Gpu
from bitlane.backends.kernel import Kernel
from bitlane.quants import BlockFormat, Packed
from bitlane.tensor import U8, Array, Tensor

KERNELS: tuple[Kernel[Any, Gpu], ...] = ()


def pack(device: Gpu, format: BlockFormat, blocks: Array) -> Packed:
    return Packed(device.upload(blocks).buffer, format, format.weights_shape(blocks.shape))


def unpack(device: Gpu, weight: Packed) -> Array:
    return device.download(Tensor.dense(weight.buffer, weight.blocks_shape, U8))
