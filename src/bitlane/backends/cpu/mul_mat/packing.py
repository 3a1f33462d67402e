"""From GGUF blocks to the layout of kernels/cpu/mul_mat/layout.h, and back."""

from dataclasses import replace

import numpy as np

from bitlane.backends.cpu.device import Cpu, call
from bitlane.backends.cpu.mul_mat.codecs import matrix_count, packed_strides, weights
from bitlane.backends.device import Device, host_view
from bitlane.quants import BlockFormat, Family, Packed, is_quantized
from bitlane.tensor import Array, Buffer, Role

LEAST_BYTES_PER_TASK = 1 << 18
# These load each entry of a codebook by itself, so that a thread decodes about 5 GB/s. More threads than so many would
# use up a desktop's bandwidth even then, and widening would only give them more to read.
WIDENING_ISAS, MOST_WIDENING_THREADS = ("avx2", "neon"), 8


def packed_bytes(cpu: Cpu, weight: Packed) -> int:
    return matrix_count(weight.shape) * packed_strides(cpu, weight)[1]


def widened_bytes(cpu: Cpu, weight: Packed) -> int:
    is_slow = weight.format.family in (Family.GRID, Family.SHIFTED) and cpu.isa in WIDENING_ISAS
    if not is_slow or cpu.threads > MOST_WIDENING_THREADS:
        return 0
    return packed_bytes(cpu, replace(weight, widened_from=lambda: np.empty(0)))


def pack(cpu: Cpu, format: BlockFormat, blocks: Array) -> Packed:
    if format.family is Family.FLOAT:
        return Device.pack(cpu, format, blocks)
    return _filled(cpu, Packed(Buffer(0), format, format.weights_shape(blocks.shape)), blocks)


def widen(cpu: Cpu, weight: Packed) -> Buffer:
    assert weight.widened_from
    return _filled(cpu, weight, np.ascontiguousarray(weight.widened_from())).buffer


def _filled(cpu: Cpu, weight: Packed, blocks: Array) -> Packed:
    weight = replace(weight, buffer=cpu.allocate(packed_bytes(cpu, weight), Role.WEIGHT))
    _convert(cpu, "pack", weight, blocks)
    return weight


def unpack(cpu: Cpu, weight: Packed) -> Array:
    if weight.widened_from:
        return np.array(weight.widened_from())
    if not is_quantized(weight):
        return Device.unpack(cpu, weight)
    blocks = np.empty(weight.blocks_shape, np.uint8)
    _convert(cpu, "unpack", weight, blocks)
    return blocks


def _convert(cpu: Cpu, entry: str, weight: Packed, blocks: Array) -> None:
    tasks = cpu.tasks(blocks.nbytes, LEAST_BYTES_PER_TASK)
    cpu.execute([call(entry, tasks, weights(cpu, weight), host_view(blocks), matrix_count(weight.shape))])
