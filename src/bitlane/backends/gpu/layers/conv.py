"""conv_update and causal_conv, which are one kernel, and the convolution of a conv_chain."""

from collections.abc import Callable
from typing import Any, NamedTuple

from bitlane import ops
from bitlane.backends.gpu.device import Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import heads, rows
from bitlane.backends.kernel import Kernel, Refusal, need_dense, need_rows, unless
from bitlane.backends.steps import Argument
from bitlane.ops.causal_conv import Convolution
from bitlane.tensor import Tensor, ceil_div

THREADS, RUN, DECODE_RUN = 128, 16, 4


class Chained(NamedTuple):
    """What another kernel takes of conv.h."""

    type: str = "NoConv"
    argument: Argument = (0,)


def chained(conv: ops.ConvUpdate | None) -> Chained:
    if not conv:
        return Chained()
    channels, width = conv.taps.shape
    argument = conv.out, conv.states, conv.x, conv.taps, conv.bias, conv.batch.argument, channels
    return Chained(f"ChainedConv<{width}, {conv.silu:d}>", argument)


def chain_kernel(
    name: str,
    source: type[ops.Node],
    gate: Callable[[Any, Gpu], Refusal | None],
    plan: Callable[[Any, Gpu, ops.ConvUpdate], list[Launch]],
) -> Kernel[ops.ConvChain, Gpu]:
    """From a kernel for the op `source`, whose plan also takes the convolution."""

    def gate_chain(node: ops.ConvChain, device: Gpu) -> Refusal | None:
        conv = node.conv
        return (
            unless(isinstance(node.source, source), f"the source is no {source.NAME}")
            or gate(node.source, device)
            or _gate(conv)
            or need_dense(conv.out, conv.states, conv.x, conv.taps, conv.bias)
        )

    return Kernel(name, ops.ConvChain, gate_chain, lambda node, device: plan(node.source, device, node.conv))


def _gate(node: Convolution, *inputs: Tensor | None) -> Refusal | None:
    fits = 1 < node.taps.shape[1] <= RUN
    return unless(fits, f"the width must be from 2 to {RUN}") or need_rows(
        node.out, node.states, node.taps, node.bias, *inputs
    )


def _launch(
    node: Convolution,
    x: Tensor,
    histories: Tensor | None,
    input_gate: Tensor | None = None,
    output_gate: Tensor | None = None,
) -> list[Launch]:
    (channels, width), batch = node.taps.shape, node.batch
    is_decode = batch.family is ops.Family.DECODE
    decode_run = min(batch.rows, max(DECODE_RUN, width - 1))
    run, pieces = (decode_run, batch.rows) if is_decode else (RUN, batch.most_pieces(RUN))
    kernel = instance("layers/conv.cu", "conv", width, run, is_decode, node.silu, bool(input_gate), bool(output_gate))
    inputs = heads(node.states), heads(histories), rows(x), x.step(1), rows(node.taps), node.bias
    operands = rows(node.out), *inputs, rows(input_gate), rows(output_gate), batch.argument, channels
    return [launch(kernel, (ceil_div(channels, THREADS), pieces), THREADS, operands)]


def _gate_update(node: ops.ConvUpdate, device: Gpu) -> Refusal | None:
    return _gate(node, node.x, node.input_gate, node.output_gate)


def _plan_update(node: ops.ConvUpdate, device: Gpu) -> list[Launch]:
    return _launch(node, node.x, None, node.input_gate, node.output_gate)


def _gate_window(node: ops.CausalConv, device: Gpu) -> Refusal | None:
    return _gate(node, node.window)


def _plan_window(node: ops.CausalConv, device: Gpu) -> list[Launch]:
    return _launch(node, node.x, node.histories)


KERNELS = (
    Kernel("conv_update", ops.ConvUpdate, _gate_update, _plan_update),
    Kernel("causal_conv", ops.CausalConv, _gate_window, _plan_window),
)
