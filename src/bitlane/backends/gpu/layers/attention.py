"""Flash attention: how large a block's batches of keys are, and how far the keys are split."""

from collections.abc import Iterator
from typing import NamedTuple

from bitlane import ops
from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import (
    MATRIX_ALIGNMENT,
    TILE,
    VECTOR_BYTES,
    arrival_counters,
    heads,
    matrix_bytes,
    rows,
)
from bitlane.backends.kernel import Kernel, Refusal, need_dense, need_rows, unless
from bitlane.tensor import F16, F32, U8, Tensor, ceil_div

LARGEST_HEAD = 256  # a warp keeps 16 rows of results in registers
MOST_DECODE_ROWS, LEAST_SPLIT_KEYS = 4 * TILE, 64


class Block(NamedTuple):
    kernel: str
    warps: int
    rows: int
    batch: int  # keys in each slot of the ring
    slots: int
    most_unsplit: int  # this many keys take about as long as merging splits would
    shared: int

    def residents(self, device: Gpu) -> int:
        """How many fit on a multiprocessor, whose registers hold two. A few static bytes cost a whole alignment."""
        return min(2, device.target.shared_per_block // (self.shared + MATRIX_ALIGNMENT))


def _part_bytes(size: int) -> int:
    return size * F16.itemsize + VECTOR_BYTES


def _prompt_blocks(size: int) -> Iterator[Block]:
    warps = 4
    for batch, slots in ((64, 3), (32, 3), (32, 2)):
        shared = max(slots * matrix_bytes(batch, size), warps * TILE * _part_bytes(size))
        yield Block("attention_prompt", warps, warps * TILE, batch, slots, 512, shared)


def _decode_blocks(size: int) -> Iterator[Block]:
    warps, most_unsplit = 8, 128 if size > 128 else 256
    beside_ring = matrix_bytes(TILE, size + warps * TILE) + TILE * (warps * F32.itemsize + _part_bytes(size))
    for batch, slots in ((128, 3), (64, 2), (32, 2)):
        shared = slots * matrix_bytes(batch, size) + beside_ring
        yield Block("attention_decode", warps, TILE, batch, slots, most_unsplit, shared)


def _group(node: ops.Attention) -> int:
    return node.q.shape[1] // node.keys.shape[0]


def _launch(node: ops.Attention, device: Gpu, block: Block) -> list[Launch]:
    (key_heads, capacity, size), tokens = node.keys.shape, node.q.shape[0]
    row_blocks = ceil_div(tokens * _group(node), block.rows)
    teams, room = key_heads * row_blocks, device.target.multiprocessors * block.residents(device)
    splits = max(1, min(room // teams, capacity // LEAST_SPLIT_KEYS))
    parts = Tensor.empty((teams, splits, block.rows, _part_bytes(size)), U8) if splits > 1 else None

    constants = (size, _group(node), block.batch, block.slots, block.most_unsplit)
    kernel = instance(f"layers/{block.kernel}.cu", block.kernel, *constants)
    operands = (*map(heads, (node.out, node.q, node.gate)), rows(node.keys), rows(node.values), node.position)
    operands += (parts, arrival_counters(device), tokens)
    return [launch(kernel, (key_heads, row_blocks, splits), block.warps * WARP, operands, shared=block.shared)]


def _gate_prompt(node: ops.Attention, device: Gpu) -> Refusal | None:
    size = node.q.shape[2]
    return (
        unless(size % TILE == 0 and size <= LARGEST_HEAD, f"heads must be a multiple of {TILE} up to {LARGEST_HEAD}")
        or need_rows(node.out, node.q, node.gate, alignment=VECTOR_BYTES)
        or need_dense(node.keys, node.values, dtypes=[F16], alignment=VECTOR_BYTES)
    )


def _plan_prompt(node: ops.Attention, device: Gpu) -> list[Launch]:
    return _launch(node, device, max(_prompt_blocks(node.q.shape[2]), key=lambda block: block.residents(device)))


def _gate_decode(node: ops.Attention, device: Gpu) -> Refusal | None:
    few = node.q.shape[0] * _group(node) <= MOST_DECODE_ROWS
    return unless(few, f"more than {MOST_DECODE_ROWS} queries share a key head") or _gate_prompt(node, device)


def _plan_decode(node: ops.Attention, device: Gpu) -> list[Launch]:
    return _launch(node, device, next(block for block in _decode_blocks(node.q.shape[2]) if block.residents(device)))


KERNELS = (
    Kernel("attention_decode", ops.Attention, _gate_decode, _plan_decode),
    Kernel("attention_prompt", ops.Attention, _gate_prompt, _plan_prompt),
)
