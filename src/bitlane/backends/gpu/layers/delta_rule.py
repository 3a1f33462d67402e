"""The delta rule: token by token for decoding, and in chunks on tensor cores for prompts."""

from bitlane import ops
from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import MATRIX_ALIGNMENT, TILE, VECTOR, VECTOR_BYTES, heads, matrix_bytes, rows
from bitlane.backends.kernel import Kernel, Refusal, need_dense, need_rows, unless
from bitlane.backends.steps import Argument
from bitlane.tensor import F32, U8, Tensor, round_up

WARP_ROWS = 16
LARGEST_RECURRENT_HEAD, LARGEST_CHUNKED_HEAD = 256, 128
WIDE = (2, 3)  # columns of a lane, and blocks of a multiprocessor
FEW_STATES = 64  # up to which each block has a multiprocessor nearly to itself
CHUNK, PREPARE_WARPS, MOST_STAGES = 32, 4, 4


def _gate(node: ops.DeltaRule, largest: int) -> Refusal | None:
    *_, size, value_size = node.states.shape
    return (
        unless(size == value_size, "keys and values must have one head size")
        or unless(size % WARP == 0 and size <= largest, f"heads must be a multiple of {WARP} up to {largest}")
        or need_dense(node.states, alignment=VECTOR_BYTES)
        or need_rows(node.out, node.q, node.k, node.v, alignment=VECTOR_BYTES)
        or need_rows(node.alpha, node.beta, node.rate, node.alpha_bias)
    )


def _gates(node: ops.DeltaRule) -> Argument:
    return rows(node.alpha), rows(node.beta), node.rate, node.alpha_bias


def _gate_recurrent(node: ops.DeltaRule, device: Gpu) -> Refusal | None:
    return _gate(node, LARGEST_RECURRENT_HEAD)


def _recurrent_shape(size: int, states: int, device: Gpu) -> tuple[int, int]:
    """A lane's columns, and the blocks of a multiprocessor. Few states need many blocks, and many need wide loads."""
    is_wide = size == LARGEST_CHUNKED_HEAD and states >= device.target.multiprocessors
    return WIDE if is_wide else (1, 1 if states <= FEW_STATES else 4)


def _plan_recurrent(node: ops.DeltaRule, device: Gpu) -> list[Launch]:
    (_, value_heads, size), key_heads = node.v.shape, node.k.shape[1]
    columns, residents = _recurrent_shape(size, value_heads * node.batch.spans, device)
    kernel = instance("layers/delta_recurrent.cu", "delta_recurrent", size, WARP_ROWS, columns, residents)
    tensors = heads(node.out), (node.states, value_heads), *map(heads, (node.q, node.k, node.v))
    operands = *tensors, _gates(node), node.batch.argument, key_heads, float(node.eps)
    grid = size // (WARP * columns), value_heads, node.batch.spans
    return [launch(kernel, grid, size // WARP_ROWS * WARP, operands)]


def _gate_chunked(node: ops.DeltaRule, device: Gpu) -> Refusal | None:
    return unless(node.batch.family is ops.Family.PREFILL, "it is for prompts") or _gate(node, LARGEST_CHUNKED_HEAD)


def _plan_chunked(node: ops.DeltaRule, device: Gpu) -> list[Launch]:
    (_, value_heads, size), key_heads = node.v.shape, node.k.shape[1]
    chunks = node.batch.most_pieces(CHUNK)
    # The sizes of the records in delta_chunks.h, and of a stage in delta_scan.cu.
    key_bytes, head_bytes = matrix_bytes(2 * CHUNK, size), matrix_bytes(CHUNK, 2 * CHUNK) + 2 * CHUNK * F32.itemsize
    records = Tensor.empty((key_heads, chunks, key_bytes), U8), Tensor.empty((value_heads, chunks, head_bytes), U8)
    warps = 2 if size % (4 * TILE) else 4
    stage_bytes = round_up(key_bytes + head_bytes + CHUNK * (warps * TILE + VECTOR) * F32.itemsize, MATRIX_ALIGNMENT)
    stages = min(MOST_STAGES, device.target.shared_per_block // stage_bytes)

    prepare = launch(
        instance("layers/delta_prepare.cu", "delta_prepare", size),
        (chunks, key_heads),
        PREPARE_WARPS * WARP,
        *(*records, heads(node.q), heads(node.k), _gates(node), node.batch.argument, value_heads, float(node.eps)),
    )
    scan = launch(
        instance("layers/delta_scan.cu", "delta_scan", size, warps, stages),
        (size // (warps * TILE), value_heads, node.batch.spans),
        warps * WARP,
        *(heads(node.out), (node.states, value_heads), heads(node.v), *records, node.batch.argument, chunks, key_heads),
        shared=stages * stage_bytes,
    )
    return [prepare, scan]


KERNELS = (
    Kernel("delta_rule_chunked", ops.DeltaRule, _gate_chunked, _plan_chunked),
    Kernel("delta_rule_recurrent", ops.DeltaRule, _gate_recurrent, _plan_recurrent),
)
