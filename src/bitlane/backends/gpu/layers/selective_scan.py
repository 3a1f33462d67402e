"""Mamba's selective scan: token by token for a few tokens, and in tiles for more."""

from bitlane import ops
from bitlane.backends.gpu.device import Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import VECTOR, VECTOR_BYTES, rows
from bitlane.backends.kernel import Kernel, Refusal, need_rows, unless
from bitlane.backends.steps import Argument
from bitlane.tensor import ceil_div

STEP_THREADS, FEWEST_TILED_TOKENS = 128, 4
LARGEST_STEP_STATE, LARGEST_TILED_STATE = 128, 16


def _gate(node: ops.SelectiveScan, smallest: int, largest: int) -> Refusal | None:
    size = node.state.shape[1]
    fits = size.bit_count() == 1 and smallest <= size <= largest
    return (
        unless(fits, f"the state size must be a power of two from {smallest} to {largest}")
        or need_rows(node.state, node.a, alignment=VECTOR_BYTES)
        or need_rows(node.out, node.x, node.dt, node.dt_bias, node.b, node.c, node.d)
    )


def _operands(node: ops.SelectiveScan) -> Argument:
    return *map(rows, (node.out, node.state, node.x, node.dt, node.a, node.b, node.c)), node.dt_bias, node.d


def _gate_step(node: ops.SelectiveScan, device: Gpu) -> Refusal | None:
    return _gate(node, VECTOR, LARGEST_STEP_STATE)


def _plan_step(node: ops.SelectiveScan, device: Gpu) -> list[Launch]:
    kernel = instance("layers/selective_step.cu", "selective_step", node.state.shape[1], STEP_THREADS)
    blocks = ceil_div(node.state.size, STEP_THREADS * VECTOR)
    return [launch(kernel, blocks, STEP_THREADS, _operands(node), *node.x.shape)]


def _gate_tiled(node: ops.SelectiveScan, device: Gpu) -> Refusal | None:
    tokens, channels = node.x.shape
    return (
        unless(tokens >= FEWEST_TILED_TOKENS, f"fewer than {FEWEST_TILED_TOKENS} tokens")
        or unless(channels % VECTOR == 0, f"the channels must be a multiple of {VECTOR}")
        or _gate(node, 2 * VECTOR, LARGEST_TILED_STATE)
        or need_rows(node.out, node.x, node.dt, node.dt_bias, node.d, alignment=VECTOR_BYTES)
    )


def _plan_tiled(node: ops.SelectiveScan, device: Gpu) -> list[Launch]:
    channels, size = node.state.shape
    kernel = instance("layers/selective_scan.cu", "selective_scan", size)
    return [launch(kernel, ceil_div(channels, size), size * size // 2, _operands(node), *node.x.shape)]


KERNELS = (
    Kernel("selective_scan_tiled", ops.SelectiveScan, _gate_tiled, _plan_tiled),
    Kernel("selective_scan_recurrent", ops.SelectiveScan, _gate_step, _plan_step),
)
