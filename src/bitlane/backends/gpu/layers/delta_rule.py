"""The delta rule: token by token for a few tokens, and in chunks on tensor cores for more."""

from bitlane import ops
from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import MATRIX_ALIGNMENT, TILE, VECTOR, VECTOR_BYTES, heads, matrix_bytes, rows
from bitlane.backends.kernel import Kernel, Refusal, need_dense, need_rows, unless
from bitlane.backends.steps import Argument
from bitlane.tensor import F32, U8, Tensor, ceil_div, round_up

WARP_ROWS = 16  # of a state, in the recurrent kernel
LARGEST_RECURRENT_HEAD, LARGEST_CHUNKED_HEAD = 256, 128
FEWEST_CHUNKED_TOKENS = 8
CHUNK, PREPARE_WARPS, MOST_STAGES = 32, 4, 4


def _gate(node: ops.DeltaRule, largest: int) -> Refusal | None:
    _, size, value_size = node.state.shape
    return (
        unless(size == value_size, "keys and values must have one head size")
        or unless(size % WARP == 0 and size <= largest, f"heads must be a multiple of {WARP} up to {largest}")
        or need_dense(node.state, alignment=VECTOR_BYTES)
        or need_rows(node.out, node.q, node.k, node.v, alignment=VECTOR_BYTES)
        or need_rows(node.alpha, node.beta, node.rate, node.alpha_bias)
    )


def _gates(node: ops.DeltaRule) -> Argument:
    return rows(node.alpha), rows(node.beta), node.rate, node.alpha_bias


def _gate_recurrent(node: ops.DeltaRule, device: Gpu) -> Refusal | None:
    return _gate(node, LARGEST_RECURRENT_HEAD)


def _plan_recurrent(node: ops.DeltaRule, device: Gpu) -> list[Launch]:
    (tokens, value_heads, size), key_heads = node.v.shape, node.k.shape[1]
    kernel = instance("layers/delta_recurrent.cu", "delta_recurrent", size, WARP_ROWS, tokens == 1)
    operands = (heads(node.out), node.state, *map(heads, (node.q, node.k, node.v)))
    grid, threads = (size // WARP, key_heads, value_heads // key_heads), size // WARP_ROWS * WARP
    return [launch(kernel, grid, threads, *operands, _gates(node), tokens, float(node.eps))]


def _gate_chunked(node: ops.DeltaRule, device: Gpu) -> Refusal | None:
    enough = node.v.shape[0] >= FEWEST_CHUNKED_TOKENS
    return unless(enough, f"fewer than {FEWEST_CHUNKED_TOKENS} tokens") or _gate(node, LARGEST_CHUNKED_HEAD)


def _plan_chunked(node: ops.DeltaRule, device: Gpu) -> list[Launch]:
    (tokens, value_heads, size), key_heads = node.v.shape, node.k.shape[1]
    chunks = ceil_div(tokens, CHUNK)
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
        *(*records, heads(node.q), heads(node.k), _gates(node), tokens, value_heads, float(node.eps)),
    )
    scan = launch(
        instance("layers/delta_scan.cu", "delta_scan", size, warps, stages),
        (size // (warps * TILE), value_heads),
        warps * WARP,
        *(heads(node.out), node.state, heads(node.v), *records, tokens, key_heads),
        shared=stages * stage_bytes,
    )
    return [prepare, scan]


KERNELS = (
    Kernel("delta_rule_chunked", ops.DeltaRule, _gate_chunked, _plan_chunked),
    Kernel("delta_rule_recurrent", ops.DeltaRule, _gate_recurrent, _plan_recurrent),
)
