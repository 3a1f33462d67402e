"""Mamba's selective scan."""

from bitlane import ops
from bitlane.backends.gpu.device import Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import rows
from bitlane.backends.kernel import Kernel, Refusal, need_rows, unless
from bitlane.tensor import F32, ceil_div

THREADS, TILE_TOKENS = 128, 32
OWNED = 2  # state values of a thread


def _gate(node: ops.SelectiveScan, device: Gpu) -> Refusal | None:
    size = node.state.shape[1]
    return (
        unless(size.bit_count() == 1 and 8 <= size <= 64, "the state size must be a power of two from 8 to 64")
        or need_rows(node.state, node.a, alignment=OWNED * F32.itemsize)
        or need_rows(node.out, node.x, node.dt, node.dt_bias, node.b, node.c, node.d)
    )


def _plan(node: ops.SelectiveScan, device: Gpu) -> list[Launch]:
    (tokens, channels), size = node.x.shape, node.state.shape[1]
    lanes = size // OWNED
    block_channels, rounds = THREADS // lanes, TILE_TOKENS // lanes if tokens > lanes else 1
    kernel = instance("layers/selective_scan.cu", "selective_scan", size, block_channels, rounds)
    out, state, x, dt, a, b, c = map(rows, (node.out, node.state, node.x, node.dt, node.a, node.b, node.c))
    operands = (out, state, x, dt, node.dt_bias, a, b, c, node.d)
    return [launch(kernel, ceil_div(channels, block_channels), THREADS, *operands, tokens, channels)]


KERNELS = (Kernel("selective_scan", ops.SelectiveScan, _gate, _plan),)
