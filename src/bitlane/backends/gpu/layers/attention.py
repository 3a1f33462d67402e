"""Flash attention: how large a block's batches of keys are, and into how many parts they are cut."""

from collections.abc import Iterator
from typing import NamedTuple

from bitlane import ops
from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import STRIP, TILE, VECTOR_BYTES, cache, heads, matrix_bytes
from bitlane.backends.kernel import Kernel, Refusal, need_dense, need_rows, unless
from bitlane.backends.steps import Argument
from bitlane.ops.batch import PAGE, pages_in_reach
from bitlane.ops.q8_cache import cell_bytes, is_q8
from bitlane.tensor import F16, F32, U8, Shape, Tensor, ceil_div, round_up

WIDEST_SIDE = 256  # a warp keeps 16 rows of results in registers
LARGEST_HEAD = 2 * WIDEST_SIDE
MOST_PROMPT_PARTS = 8
MERGE_COLUMNS = 8
# Keys in a slot, and slots. The first that fits is taken.
DECODE_RINGS = (128, 3), (64, 2), (32, 2), (16, 2)
Q8_DECODE_RINGS = (64, 3), (32, 2), (16, 2)  # two blocks share a multiprocessor, and one decodes as the other sums


class Block(NamedTuple):
    kernel: str
    warps: int
    rows: int
    batch: int  # keys in each slot of the ring
    slots: int
    unit: int  # a part is a multiple of so many keys
    shared: int
    sides: int = 1

    def residents(self, device: Gpu) -> int:
        """How many fit on a multiprocessor, whose registers hold two, or one that has two sides."""
        return min(2 // self.sides, device.target.shared_per_block // self.shared)


def _ring_bytes(node: ops.Attention, slots: int, batch: int) -> int:
    size, packed = node.q.shape[2], (is_q8(node.keys), is_q8(node.values))
    matrix = matrix_bytes(batch, size if size <= WIDEST_SIDE else round_up(size, 2 * STRIP))
    return any(packed) * matrix + slots * (batch * cell_bytes(size) if all(packed) else matrix)


def _prompt_blocks(node: ops.Attention) -> Iterator[Block]:
    size = node.q.shape[2]
    warps, unit, sides = 4, 2048, ceil_div(size, WIDEST_SIDE)
    for batch, slots in ((64, 3), (32, 3), (32, 2), (16, 2))[: 2 + sides]:
        exchanged_scores = sides * warps * TILE * batch * F32.itemsize if sides > 1 else 0
        shared = _ring_bytes(node, slots, batch) + exchanged_scores
        yield Block("attention_prompt", sides * warps, warps * TILE, batch, slots, unit, shared, sides)


def _decode_blocks(node: ops.Attention) -> Iterator[Block]:
    size = node.q.shape[2]
    warps, unit = 8, 32 if size > 128 else 64
    beside_ring = matrix_bytes(TILE, size + warps * TILE) + TILE * warps * F32.itemsize
    for batch, slots in Q8_DECODE_RINGS if is_q8(node.keys) and is_q8(node.values) else DECODE_RINGS:
        shared = _ring_bytes(node, slots, batch) + beside_ring
        yield Block(
            "attention_decode", warps, TILE, batch, slots, min(batch, unit), shared, ceil_div(size, WIDEST_SIDE)
        )


def _parts(node: ops.Attention, most: int) -> Argument:
    rows, query_heads, size = node.q.shape
    return Tensor.empty((most, rows, query_heads, size * F16.itemsize + VECTOR_BYTES), U8), most, node.window


def _attend(node: ops.Attention, block: Block, grid: Shape, parts: Argument, *more: Argument) -> Launch:
    constants = (
        node.q.shape[2],
        node.group,
        block.batch,
        block.slots,
        block.unit,
        is_q8(node.keys),
        is_q8(node.values),
    )
    kernel = instance(f"layers/{block.kernel}.cu", block.kernel, *constants)
    operands = (heads(node.q), cache(node.keys), cache(node.values), node.batch.argument, parts, node.scale)
    return launch(kernel, grid, block.warps * WARP, operands, *more, shared=block.shared)


def _merge(node: ops.Attention, block: Block, parts: Argument, *, lanes: int, threads: int, fewest: int) -> Launch:
    rows, query_heads, size = node.q.shape
    constants = (size, block.unit, query_heads, lanes, threads, fewest)
    kernel = instance("layers/attention_merge.cu", "attention_merge", *constants)
    grid = rows, ceil_div(query_heads * size // MERGE_COLUMNS * lanes, threads)
    return launch(kernel, grid, threads, heads(node.out), heads(node.gate), node.sinks, node.batch.argument, parts)


def _gate_decode(node: ops.Attention, device: Gpu) -> Refusal | None:
    size = node.q.shape[2]
    return (
        unless(size % TILE == 0 and size <= LARGEST_HEAD, f"heads must be a multiple of {TILE} up to {LARGEST_HEAD}")
        or unless(
            is_q8(node.keys) == is_q8(node.values) or size <= WIDEST_SIDE or size % (2 * STRIP) == 0,
            "a head of this size must have keys and values of one type",
        )
        or need_rows(node.out, node.q, node.gate, alignment=VECTOR_BYTES)
        or need_rows(node.sinks)
        or need_dense(node.keys, node.values, dtypes=[F16, U8])
        or unless(
            all(pages.reshape(-1).row_alignment >= VECTOR_BYTES for pages in (node.keys, node.values)),
            f"the caches are not aligned to {VECTOR_BYTES} bytes",
        )
    )


def _plan_decode(node: ops.Attention, device: Gpu) -> list[Launch]:
    block = next(block for block in _decode_blocks(node) if block.residents(device))
    tiles = node.keys.shape[1] * ceil_div(node.group, block.rows)
    most = max(1, device.target.multiprocessors * block.residents(device) // tiles)  # enough to fill the GPU
    parts = _parts(node, most)
    return [_attend(node, block, (tiles, most), parts), _merge(node, block, parts, lanes=8, threads=64, fewest=1)]


def _gate_prompt(node: ops.Attention, device: Gpu) -> Refusal | None:
    return unless(node.batch.family is ops.Family.PREFILL, "it is for prompts") or _gate_decode(node, device)


def _plan_prompt(node: ops.Attention, device: Gpu) -> list[Launch]:
    block = max(_prompt_blocks(node), key=lambda block: block.residents(device))
    pages, key_heads, *_ = node.keys.shape
    most = min(MOST_PROMPT_PARTS, ceil_div(min(pages, pages_in_reach(node.window) + 1) * PAGE, block.unit))
    grid = key_heads, node.batch.most_pieces(block.rows, node.group), most
    parts = _parts(node, most) if most > 1 else (None, 1, node.window)
    attend = _attend(node, block, grid, parts, heads(node.out), heads(node.gate), node.sinks)
    return [attend, _merge(node, block, parts, lanes=1, threads=512, fewest=2)] if most > 1 else [attend]


KERNELS = (
    Kernel("attention_prompt", ops.Attention, _gate_prompt, _plan_prompt),
    Kernel("attention_decode", ops.Attention, _gate_decode, _plan_decode),
)
