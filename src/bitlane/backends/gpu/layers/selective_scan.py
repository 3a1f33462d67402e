"""Mamba's selective scan: token by token for decoding, and in tiles for prompts."""

from bitlane import ops
from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import VECTOR, VECTOR_BYTES, heads, rows
from bitlane.backends.kernel import Kernel, Refusal, need_rows, unless
from bitlane.backends.steps import Argument
from bitlane.tensor import ceil_div

STEP_THREADS, HEAD_QUADS = 128, 8
LARGEST_STATE, TILED_STATES = WARP * VECTOR, (8, 16)


def _gate_step(node: ops.SelectiveScan, device: Gpu) -> Refusal | None:
    size = node.states.shape[2]
    fits = size % VECTOR == 0 and size <= LARGEST_STATE
    return (
        unless(fits, f"the state size must be a multiple of {VECTOR} up to {LARGEST_STATE}")
        or need_rows(node.states, node.a, alignment=VECTOR_BYTES)
        or need_rows(node.out, node.x, node.dt, node.dt_bias, node.b, node.c, node.d, node.gate)
    )


def _operands(node: ops.SelectiveScan) -> Argument:
    inputs = *map(rows, (node.x, node.dt, node.a, node.gate)), heads(node.b), heads(node.c), node.dt_bias, node.d
    sizes = node.x.shape[1], node.head_size, node.group_size
    return rows(node.out), heads(node.states), *inputs, node.batch.argument, *sizes


def _lanes(size: int) -> int:
    """That share a channel's state."""
    return 1 << (size // VECTOR - 1).bit_length()


def _plan_step(node: ops.SelectiveScan, device: Gpu) -> list[Launch]:
    _, channels, size = node.states.shape
    kernel = instance("layers/selective_step.cu", "selective_step", size, _lanes(size), STEP_THREADS, node.by_heads)
    blocks = ceil_div(channels * _lanes(size), STEP_THREADS)
    return [launch(kernel, (blocks, node.batch.spans), STEP_THREADS, _operands(node))]


def _gate_tiled(node: ops.SelectiveScan, device: Gpu) -> Refusal | None:
    size = node.states.shape[2]
    run = size if node.b.shape[1] > 1 else VECTOR
    return (
        unless(node.batch.family is ops.Family.PREFILL, "it is for prompts")
        or unless(not node.by_heads and not node.gate, "it takes no heads and no gate")
        or unless(size in TILED_STATES, f"the state size must be one of {TILED_STATES}")
        or unless(node.group_size % run == 0, f"the channels of a group must be a multiple of {run}")
        or _gate_step(node, device)
        or need_rows(node.out, node.x, node.dt, node.dt_bias, node.d, alignment=VECTOR_BYTES)
    )


def _plan_tiled(node: ops.SelectiveScan, device: Gpu) -> list[Launch]:
    _, channels, size = node.states.shape
    kernel = instance("layers/selective_scan.cu", "selective_scan", size)
    return [launch(kernel, (ceil_div(channels, size), node.batch.spans), size * size // 2, _operands(node))]


def _gate_heads(node: ops.SelectiveScan, device: Gpu) -> Refusal | None:
    return (
        unless(node.batch.family is ops.Family.PREFILL, "it is for prompts")
        or unless(node.by_heads and node.head_size % VECTOR == 0, f"it takes heads of a multiple of {VECTOR}")
        or _gate_step(node, device)
        or need_rows(node.b, node.c, alignment=VECTOR_BYTES)
    )


def _plan_heads(node: ops.SelectiveScan, device: Gpu) -> list[Launch]:
    _, groups, size = node.b.shape
    lanes = max(_lanes(size), WARP // HEAD_QUADS)
    kernel = instance("layers/selective_heads.cu", "selective_heads", size, lanes)
    grid = ceil_div(node.group_size, HEAD_QUADS * VECTOR), groups, node.batch.spans
    return [launch(kernel, grid, HEAD_QUADS * lanes, _operands(node))]


KERNELS = (
    Kernel("selective_scan_tiled", ops.SelectiveScan, _gate_tiled, _plan_tiled),
    Kernel("selective_scan_heads", ops.SelectiveScan, _gate_heads, _plan_heads),
    Kernel("selective_scan_recurrent", ops.SelectiveScan, _gate_step, _plan_step),
)
