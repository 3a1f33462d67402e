"""Packed weights on a GPU: the tiles of kernels/gpu/mul_mat/layout.h, and their codebooks."""

import math
import threading
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

from bitlane.backends.device import Device
from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.quants import BlockFormat, Family, Packed, is_quantized
from bitlane.tensor import U8, Array, Buffer, Role, Shape, Tensor, ceil_div, round_up

TILE_ROWS, TILE_WIDTH, PLANE_BYTES = 8, 256, 16 * WARP
RANGES_ALIGNMENT = 16  # a byte for each row follows the tiles
STAGING_BYTES, REPACK_THREADS = 64 << 20, 128


def steps_of(k: int) -> int:
    """The tiles in a band, which is eight whole rows."""
    return ceil_div(k, TILE_WIDTH)


def bands_of(rows: int) -> int:
    return ceil_div(rows, TILE_ROWS)


def tile_bytes(format: BlockFormat) -> int:
    return TILE_ROWS * format.row_bytes(TILE_WIDTH)


def cut_bytes(format: BlockFormat, k: int) -> int:
    """That a band's last tile lacks: the planes of codes that lie wholly past k."""
    slice_bits = 1 << int(math.log2(8 * format.block_bytes / format.block_weights))
    return -k % TILE_WIDTH * TILE_ROWS * slice_bits // 8 // PLANE_BYTES * PLANE_BYTES


def band_bytes(format: BlockFormat, k: int) -> int:
    return steps_of(k) * tile_bytes(format) - cut_bytes(format, k)


def packed_bytes(format: BlockFormat, shape: Shape) -> int:
    *stack, rows, k = shape
    if format.family is Family.FLOAT:
        return math.prod(stack) * rows * format.row_bytes(k)
    matrix = bands_of(rows) * band_bytes(format, k) + round_up(rows, RANGES_ALIGNMENT)
    return math.prod(stack) * matrix + cut_bytes(format, k)  # as the very last tile is read whole too


class Packer(threading.local):
    """Each thread keeps its staging memory from weight to weight, as freeing any holds up the whole GPU."""

    def __init__(self, device: Gpu) -> None:
        self._device, self._staging = device, Buffer(0)

    def __call__(self, format: BlockFormat, blocks: Array) -> Packed:
        device = self._device
        if format.family is Family.FLOAT:
            return Device.pack(device, format, blocks)
        shape = format.weights_shape(blocks.shape)
        weight = Packed(device.allocate(packed_bytes(format, shape), Role.WEIGHT), format, shape)
        chunks = list(_chunks(weight, blocks, self._stage, packing=True))
        for chunk, staging, step in chunks:
            device.write(staging, chunk)
            device.execute([step, _measure_rows(device, weight)] if step is chunks[-1][2] else [step])
        return weight

    def _stage(self, nbytes: int) -> Buffer:
        if self._staging.nbytes < nbytes:
            self._staging = self._device.allocate(nbytes, Role.PORT)
        return self._staging


def unpack(device: Gpu, weight: Packed) -> Array:
    if not is_quantized(weight):
        return Device.unpack(device, weight)
    blocks = np.empty(weight.blocks_shape, np.uint8)
    for chunk, staging, step in _chunks(weight, blocks, partial(device.allocate, role=Role.PORT), packing=False):
        device.execute([step])
        device.read(staging, chunk)
    return blocks


def _measure_rows(device: Gpu, weight: Packed) -> Launch:
    *stack, rows, k = weight.shape
    kernel, bands = (
        instance("mul_mat/measure_rows.cu", "measure_rows", weight.format),
        math.prod(stack) * bands_of(rows),
    )
    arguments = weight, codebook(device, weight.format), bands, rows, steps_of(k), band_bytes(weight.format, k)
    return launch(kernel, ceil_div(bands * WARP, REPACK_THREADS), REPACK_THREADS, *arguments)


def _chunks(
    weight: Packed, blocks: Array, stage: Callable[[int], Buffer], *, packing: bool
) -> Iterator[tuple[Array, int, Launch]]:
    """Runs of rows, each with the address where it is staged and the launch that repacks it."""
    if not blocks.size:
        return
    (*_, rows, k), flat = weight.shape, blocks.reshape(-1, blocks.shape[-1])
    rows_at_once = min(len(flat), ceil_div(STAGING_BYTES, flat.shape[1]))
    staging = Tensor.dense(stage(rows_at_once * flat.shape[1]), (rows_at_once, flat.shape[1]), U8)
    kernel = instance("mul_mat/repack.cu", "repack", weight.format)
    for first in range(0, len(flat), rows_at_once):
        chunk = flat[first : first + rows_at_once]
        grid = ceil_div(len(chunk) * steps_of(k), REPACK_THREADS)
        sizes = first, len(chunk), rows, k, band_bytes(weight.format, k)
        step = launch(kernel, grid, REPACK_THREADS, weight, staging, *sizes, packing)
        yield chunk, staging.buffer.address, step


def codebook(device: Gpu, format: BlockFormat) -> Tensor | None:
    return None if format.codebook is None else device.constant(("codebook", format), lambda: _stored_codebook(format))


def _stored_codebook(format: BlockFormat) -> Array:
    """A StoredCodebook of kernels/gpu/mul_mat/strip.h."""
    values, levels = format.codebook, np.zeros((4, 4), np.int8)
    assert values is not None
    if format.family is Family.TABLE:
        levels, entries = values.reshape(4, 4), levels[:0]
    elif values.shape[1] == 4:
        levels[:2], entries = ((0, -1, 0, -1), (0, 0, -1, -1)), values
    else:
        distinct, choices = np.unique(values, return_inverse=True)
        levels[:2, :3] = (distinct, -distinct) if format.family is Family.GRID else (8 * distinct + 1, 8 * distinct - 1)
        nibbles = choices.reshape(values.shape).astype(np.int8)
        entries = nibbles[:, ::2] | nibbles[:, 1::2] << 4
    return np.concatenate([*[levels] * WARP, entries])


def shared_codebook(format: BlockFormat, room: int) -> tuple[int, int]:
    """How many copies of a codebook go into `room` bytes of shared memory, and the bytes that they take."""
    one = 4 * len(format.codebook) if format.codebook is not None and format.family is not Family.TABLE else 0
    return next(((copies, copies * one) for copies in (32, 16, 8, 4) if 0 < copies * one <= room), (1, 0))
