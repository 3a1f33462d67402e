"""From the CPU's packed weights to the GPU's, on the GPU.

Neither layout is described here. The way from one to the other is read off the two packers, by giving them a row for
each bit of a block, so it cannot drift from either.
"""

import math
from functools import cache
from typing import NamedTuple

import numpy as np

from bitlane.backends.device import Device
from bitlane.backends.gpu.device import WARP, Gpu, Instance, Launch, instance, launch
from bitlane.backends.gpu.mul_mat.tiles import TILE_ROWS, TILE_WIDTH, band_bytes, bands_of, steps_of, tile_bytes
from bitlane.backends.steps import Argument
from bitlane.quants import BlockFormat, Packed
from bitlane.tensor import U8, Array, Buffer, Tensor, ceil_div

THREADS, WORD, PITCH_BYTES = 128, 4, 73 * 4  # as in kernels/gpu/relayout.cu
MOVE = np.dtype([("mask", np.uint32), ("from", np.uint16), ("rotation", np.uint16)])


class _Layout:
    """How a device keeps a tile: TILE_WIDTH weights of so many rows, in so many bytes."""

    def __init__(self, device: Device, format: BlockFormat, rows: int, nbytes: int) -> None:
        self._device, self._format, self.rows, self.nbytes = device, format, rows, nbytes
        width = format.row_bytes(TILE_WIDTH)
        # A tile of zeros, and then a tile for each row, which is all ones.
        ones = np.repeat(255 * np.eye(rows + 1, rows, -1, U8).reshape(-1, 1), width, axis=1)
        zeros, *marked = self._tiles(ones)
        self._owned = np.stack([np.flatnonzero(tile != zeros) for tile in marked])  # by each row, in order
        self.zeros = zeros[self._owned[0]]
        # For each bit of the GGUF blocks, the bits of a row that it flips.
        units = np.packbits(np.eye(8 * width, dtype=U8), axis=1, bitorder="little")
        images = self._tiles(units)[:, self._owned].reshape(-1, self.zeros.size)[: len(units)] ^ self.zeros
        self.causes, self.effects = np.nonzero(np.unpackbits(images, axis=1, bitorder="little"))

    def _tiles(self, blocks: Array) -> Array:
        stored = self._device.pack(self._format, blocks).buffer
        return self._device.download(Tensor.dense(stored, (ceil_div(len(blocks), self.rows), self.nbytes), U8))

    def places(self) -> Array:
        """Of each byte of a tile among its sorted rows. Those that only pad go past the first row's end."""
        assert self.zeros.size < PITCH_BYTES
        places = np.full(self.nbytes, PITCH_BYTES - 1, np.uint16)
        places[self._owned] = PITCH_BYTES * np.arange(self.rows)[:, None] + np.arange(self.zeros.size)
        return places


class _Way(NamedTuple):
    old_rows: int
    old_tile_bytes: int
    old_places: Tensor
    new_places: Tensor
    moves: Argument


@cache
def _way(gpu: Gpu, host: Device, format: BlockFormat) -> _Way:
    def host_bytes(rows: int) -> int:
        return host.packed_bytes(Packed(Buffer(0), format, (rows, TILE_WIDTH)))

    rows = next(rows for rows in range(1, WARP + 1) if host_bytes(rows + 1) > host_bytes(1))
    old, new = _Layout(host, format, rows, host_bytes(1)), _Layout(gpu, format, TILE_ROWS, tile_bytes(format))
    assert not old.zeros.any() and (old.causes == np.arange(old.causes.size)).all(), "the host must only move bits"
    sources, targets = old.effects[new.causes], new.effects
    ways, way_of_bit = np.unique([targets // 32, sources // 32, (targets - sources) % 32], axis=1, return_inverse=True)
    moves = np.zeros(ways.shape[1], MOVE)
    to, moves["from"], moves["rotation"] = ways
    np.bitwise_or.at(moves["mask"], way_of_bit.ravel(), (1 << sources % 32).astype(np.uint32))
    constants = np.pad(new.zeros, (0, -new.zeros.size % WORD))
    words = constants.size // WORD
    firsts = np.searchsorted(to, np.arange(words + 1)).astype(np.uint32)
    tables = [gpu.upload(table.view(U8)) for table in (old.places(), new.places(), moves, firsts, constants)]
    return _Way(rows, old.nbytes, tables[0], tables[1], (*tables[2:], words))


def kernel(old_rows: int) -> Instance:
    return instance("relayout.cu", "relayout", old_rows, TILE_ROWS)


def relayout(gpu: Gpu, host: Device, to: Packed, source: Tensor, ids: Tensor | None = None) -> list[Launch]:
    """`source` has the bytes of `host.pack`. Of a stack, `ids` may name the only experts that are wanted.

    It fills only the tiles. The rows' ranges after them serve the int8 products, which no prompt uses.
    """
    way, (*stack, rows, k) = _way(gpu, host, to.format), to.shape
    old_size, new_size = way.old_tile_bytes // WORD, tile_bytes(to.format) // WORD
    old = source, way.old_places, old_size, old_size * k // TILE_WIDTH, ceil_div(rows, way.old_rows)
    new = to, way.new_places, new_size, band_bytes(to.format, k) // WORD, bands_of(rows)
    grid = steps_of(k), ceil_div(rows, WARP), math.prod(stack)
    return [launch(kernel(way.old_rows), grid, THREADS, new, old, way.moves, ids, ids.size if ids else 0)]
