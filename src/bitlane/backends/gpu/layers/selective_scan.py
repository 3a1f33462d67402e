"""Mamba's selective scan: token by token for decoding, and in tiles for prompts."""

from bitlane import ops
from bitlane.backends.gpu.device import Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import VECTOR, VECTOR_BYTES, heads, rows
from bitlane.backends.kernel import Kernel, Refusal, need_rows, unless
from bitlane.backends.steps import Argument
from bitlane.tensor import ceil_div

STEP_THREADS = 128
LARGEST_STEP_STATE, LARGEST_TILED_STATE = 128, 16


def _gate(node: ops.SelectiveScan, smallest: int, largest: int) -> Refusal | None:
    size = node.a.shape[1]
    fits = size.bit_count() == 1 and smallest <= size <= largest
    return (
        unless(fits, f"the state size must be a power of two from {smallest} to {largest}")
        or need_rows(node.states, node.a, alignment=VECTOR_BYTES)
        or need_rows(node.out, node.x, node.dt, node.dt_bias, node.b, node.c, node.d)
    )


def _operands(node: ops.SelectiveScan) -> Argument:
    inputs = *map(rows, (node.x, node.dt, node.a, node.b, node.c)), node.dt_bias, node.d
    return rows(node.out), heads(node.states), *inputs, node.batch.argument, node.a.shape[0]


def _gate_step(node: ops.SelectiveScan, device: Gpu) -> Refusal | None:
    return _gate(node, VECTOR, LARGEST_STEP_STATE)


def _plan_step(node: ops.SelectiveScan, device: Gpu) -> list[Launch]:
    kernel = instance("layers/selective_step.cu", "selective_step", node.a.shape[1], STEP_THREADS)
    blocks = ceil_div(node.a.size, STEP_THREADS * VECTOR)
    return [launch(kernel, (blocks, node.batch.spans), STEP_THREADS, _operands(node))]


def _gate_tiled(node: ops.SelectiveScan, device: Gpu) -> Refusal | None:
    return (
        unless(node.batch.family is ops.Family.PREFILL, "it is for prompts")
        or unless(node.a.shape[0] % VECTOR == 0, f"the channels must be a multiple of {VECTOR}")
        or _gate(node, 2 * VECTOR, LARGEST_TILED_STATE)
        or need_rows(node.out, node.x, node.dt, node.dt_bias, node.d, alignment=VECTOR_BYTES)
    )


def _plan_tiled(node: ops.SelectiveScan, device: Gpu) -> list[Launch]:
    channels, size = node.a.shape
    kernel = instance("layers/selective_scan.cu", "selective_scan", size)
    return [launch(kernel, (ceil_div(channels, size), node.batch.spans), size * size // 2, _operands(node))]


KERNELS = (
    Kernel("selective_scan_tiled", ops.SelectiveScan, _gate_tiled, _plan_tiled),
    Kernel("selective_scan_recurrent", ops.SelectiveScan, _gate_step, _plan_step),
)
