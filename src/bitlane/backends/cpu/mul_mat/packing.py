"""From GGUF blocks to the layout of kernels/cpu/mul_mat/layout.h, and back."""

import numpy as np

from bitlane.backends.cpu.device import Cpu, call
from bitlane.backends.cpu.mul_mat.codecs import matrix_count, packed_strides, weights
from bitlane.backends.device import Device, host_view
from bitlane.quants import BlockFormat, Family, Packed, is_quantized
from bitlane.tensor import Array, Role, Shape

LEAST_BYTES_PER_TASK = 1 << 18


def packed_bytes(cpu: Cpu, format: BlockFormat, shape: Shape) -> int:
    return matrix_count(shape) * packed_strides(cpu, format, shape)[1]


def pack(cpu: Cpu, format: BlockFormat, blocks: Array) -> Packed:
    if format.family is Family.FLOAT:
        return Device.pack(cpu, format, blocks)
    shape = format.weights_shape(blocks.shape)
    weight = Packed(cpu.allocate(packed_bytes(cpu, format, shape), Role.WEIGHT), format, shape)
    _convert(cpu, "pack", weight, blocks)
    return weight


def unpack(cpu: Cpu, weight: Packed) -> Array:
    if not is_quantized(weight):
        return Device.unpack(cpu, weight)
    blocks = np.empty(weight.blocks_shape, np.uint8)
    _convert(cpu, "unpack", weight, blocks)
    return blocks


def _convert(cpu: Cpu, entry: str, weight: Packed, blocks: Array) -> None:
    tasks = cpu.tasks(blocks.nbytes, LEAST_BYTES_PER_TASK)
    cpu.execute([call(entry, tasks, weights(cpu, weight), host_view(blocks), matrix_count(weight.shape))])
