"""Flash attention: how large a block's batches of keys are, and how far the keys are split."""

from bitlane import ops
from bitlane.backends.gpu.device import KIB, WARP, Gpu, Launch, instance, launch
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
PROMPT_WARPS, DECODE_WARPS = 4, 8
MOST_DECODE_ROWS = 4 * TILE
# (keys in a batch, slots), best first.
PROMPT_RINGS = ((64, 3), (32, 3), (32, 2))
DECODE_RINGS = ((128, 3), (64, 2), (32, 2))
# Merging splits takes a trip through memory, which costs about as much as this many bytes of the cache or keys.
UNSPLIT_DECODE_BYTES, UNSPLIT_DECODE_KEYS, UNSPLIT_PROMPT_KEYS = 128 * KIB, 256, 512


def _part_bytes(size: int) -> int:
    return size * F16.itemsize + VECTOR_BYTES


def _group(node: ops.Attention) -> int:
    return node.q.shape[1] // node.keys.shape[0]


def _blocks_that_fit(shared: int, device: Gpu) -> int:
    """On one multiprocessor, up to the two that its registers hold. A few static bytes cost a whole alignment."""
    return min(2, device.target.shared_per_block // (shared + MATRIX_ALIGNMENT))


def _launch(
    name: str,
    node: ops.Attention,
    device: Gpu,
    ring: tuple[int, int],
    *,
    block_rows: int,
    warps: int,
    shared: int,
    most_unsplit: int,
) -> list[Launch]:
    (key_heads, capacity, size), tokens = node.keys.shape, node.q.shape[0]
    row_blocks = ceil_div(tokens * _group(node), block_rows)
    teams, room = key_heads * row_blocks, device.target.multiprocessors * _blocks_that_fit(shared, device)
    splits = max(1, min(room // teams, capacity // ring[0]))
    parts = Tensor.empty((teams, splits, block_rows, _part_bytes(size)), U8) if splits > 1 else None

    kernel = instance(f"layers/{name}.cu", name, size, _group(node), *ring, most_unsplit)
    operands = (*map(heads, (node.out, node.q, node.gate)), rows(node.keys), rows(node.values), node.position)
    operands += (parts, arrival_counters(device), tokens)
    return [launch(kernel, (key_heads, row_blocks, splits), warps * WARP, operands, shared=shared)]


def _gate_prompt(node: ops.Attention, device: Gpu) -> Refusal | None:
    size = node.q.shape[2]
    return (
        unless(size % TILE == 0 and size <= LARGEST_HEAD, f"heads must be a multiple of {TILE} up to {LARGEST_HEAD}")
        or need_rows(node.out, node.q, node.gate, alignment=VECTOR_BYTES)
        or need_dense(node.keys, node.values, dtypes=[F16], alignment=VECTOR_BYTES)
    )


def _plan_prompt(node: ops.Attention, device: Gpu) -> list[Launch]:
    size, block_rows = node.q.shape[2], PROMPT_WARPS * TILE

    def shared(batch: int, slots: int) -> int:
        return max(slots * matrix_bytes(batch, size), block_rows * _part_bytes(size))

    ring = max(PROMPT_RINGS, key=lambda ring: _blocks_that_fit(shared(*ring), device))
    return _launch(
        "attention_prompt",
        node,
        device,
        ring,
        block_rows=block_rows,
        warps=PROMPT_WARPS,
        shared=shared(*ring),
        most_unsplit=UNSPLIT_PROMPT_KEYS,
    )


def _gate_decode(node: ops.Attention, device: Gpu) -> Refusal | None:
    few = node.q.shape[0] * _group(node) <= MOST_DECODE_ROWS
    return unless(few, f"more than {MOST_DECODE_ROWS} queries share a key head") or _gate_prompt(node, device)


def _plan_decode(node: ops.Attention, device: Gpu) -> list[Launch]:
    size = node.q.shape[2]

    def shared(batch: int, slots: int) -> int:
        matrices = (
            slots * matrix_bytes(batch, size) + matrix_bytes(TILE, size) + matrix_bytes(TILE, DECODE_WARPS * TILE)
        )
        return matrices + TILE * (DECODE_WARPS * F32.itemsize + _part_bytes(size))

    ring = next(ring for ring in DECODE_RINGS if _blocks_that_fit(shared(*ring), device))
    most_unsplit = min(UNSPLIT_DECODE_KEYS, UNSPLIT_DECODE_BYTES // (2 * size * F16.itemsize))
    return _launch(
        "attention_decode",
        node,
        device,
        ring,
        block_rows=TILE,
        warps=DECODE_WARPS,
        shared=shared(*ring),
        most_unsplit=most_unsplit,
    )


KERNELS = (
    Kernel("attention_decode", ops.Attention, _gate_decode, _plan_decode),
    Kernel("attention_prompt", ops.Attention, _gate_prompt, _plan_prompt),
)
