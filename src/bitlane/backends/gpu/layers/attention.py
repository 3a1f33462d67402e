"""Flash attention: how large a block's batches of keys are, and how far the keys are split."""

from collections.abc import Iterator
from typing import NamedTuple

from bitlane import ops
from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import (
    TILE,
    VECTOR_BYTES,
    heads,
    matrix_bytes,
    rows,
)
from bitlane.backends.kernel import Kernel, Refusal, need_dense, need_rows, unless
from bitlane.backends.steps import Argument
from bitlane.tensor import F16, F32, I32, U8, Tensor, ceil_div

LARGEST_HEAD = 256  # a warp keeps 16 rows of results in registers
MOST_DECODE_ROWS = 4 * TILE
MERGE_THREADS, MERGE_COLUMNS, DECODE_MERGE_LANES = 64, 8, 8


class Block(NamedTuple):
    kernel: str
    warps: int
    rows: int
    batch: int  # keys in each slot of the ring
    slots: int
    least_share: int  # keys of a split
    shared: int

    def residents(self, device: Gpu) -> int:
        """How many fit on a multiprocessor, whose registers hold two."""
        return min(2, device.target.shared_per_block // self.shared)


def _prompt_blocks(size: int) -> Iterator[Block]:
    warps, least_share = 4, 256
    for batch, slots in ((64, 3), (32, 3), (32, 2)):
        yield Block(
            "attention_prompt", warps, warps * TILE, batch, slots, least_share, slots * matrix_bytes(batch, size)
        )


def _decode_blocks(size: int) -> Iterator[Block]:
    warps, least_share = 8, 32 if size > 128 else 64
    beside_ring = matrix_bytes(TILE, size + warps * TILE) + TILE * warps * F32.itemsize
    for batch, slots in ((128, 3), (64, 2), (32, 2)):
        shared = slots * matrix_bytes(batch, size) + beside_ring
        yield Block("attention_decode", warps, TILE, batch, slots, min(batch, least_share), shared)


def _group(node: ops.Attention) -> int:
    return node.q.shape[1] // node.keys.shape[0]


def _grid(node: ops.Attention, device: Gpu, block: Block) -> tuple[int, int, int]:
    """With as many splits as it takes to fill the GPU."""
    key_heads, capacity, _ = node.keys.shape
    row_blocks = ceil_div(node.q.shape[0] * _group(node), block.rows)
    room = device.target.multiprocessors * block.residents(device) // (key_heads * row_blocks)
    return key_heads, row_blocks, max(1, min(room, capacity // block.least_share))


def _attend(node: ops.Attention, block: Block, grid: tuple[int, int, int], parts: Argument, *more: Argument) -> Launch:
    tokens, _, size = node.q.shape
    constants = (size, _group(node), block.batch, block.slots, block.least_share)
    kernel = instance(f"layers/{block.kernel}.cu", block.kernel, *constants)
    operands = (heads(node.q), rows(node.keys), rows(node.values), node.position, parts, tokens)
    return launch(kernel, grid, block.warps * WARP, operands, *more, shared=block.shared)


def _parts(node: ops.Attention, splits: int) -> Argument:
    tokens, query_heads, size = node.q.shape
    return Tensor.empty((splits, tokens, query_heads, size * F16.itemsize + VECTOR_BYTES), U8), Tensor.empty((1,), I32)


def _merge(node: ops.Attention, parts: Argument, lanes: int) -> Launch:
    tokens, query_heads, size = node.q.shape
    kernel = instance("layers/attention_merge.cu", "attention_merge", size, query_heads, lanes, MERGE_THREADS)
    blocks = ceil_div(node.q.size // MERGE_COLUMNS * lanes, MERGE_THREADS)
    return launch(kernel, blocks, MERGE_THREADS, heads(node.out), heads(node.gate), parts, tokens)


def _gate_prompt(node: ops.Attention, device: Gpu) -> Refusal | None:
    size = node.q.shape[2]
    return (
        unless(size % TILE == 0 and size <= LARGEST_HEAD, f"heads must be a multiple of {TILE} up to {LARGEST_HEAD}")
        or need_rows(node.out, node.q, node.gate, alignment=VECTOR_BYTES)
        or need_dense(node.keys, node.values, dtypes=[F16], alignment=VECTOR_BYTES)
    )


def _plan_prompt(node: ops.Attention, device: Gpu) -> list[Launch]:
    block = max(_prompt_blocks(node.q.shape[2]), key=lambda block: block.residents(device))
    grid = _, _, splits = _grid(node, device, block)
    if splits == 1:
        return [_attend(node, block, grid, (None, None), heads(node.out), heads(node.gate))]
    parts = _parts(node, splits)
    return [_attend(node, block, grid, parts, heads(None), heads(None)), _merge(node, parts, lanes=1)]


def _gate_decode(node: ops.Attention, device: Gpu) -> Refusal | None:
    few = node.q.shape[0] * _group(node) <= MOST_DECODE_ROWS
    return unless(few, f"more than {MOST_DECODE_ROWS} queries share a key head") or _gate_prompt(node, device)


def _plan_decode(node: ops.Attention, device: Gpu) -> list[Launch]:
    block = next(block for block in _decode_blocks(node.q.shape[2]) if block.residents(device))
    grid = _, _, splits = _grid(node, device, block)
    parts = _parts(node, splits)
    return [_attend(node, block, grid, parts), _merge(node, parts, DECODE_MERGE_LANES)]


KERNELS = (
    Kernel("attention_decode", ops.Attention, _gate_decode, _plan_decode),
    Kernel("attention_prompt", ops.Attention, _gate_prompt, _plan_prompt),
)
