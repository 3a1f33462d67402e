"""conv_update and causal_conv, which are one kernel."""

from bitlane import ops
from bitlane.backends.gpu.device import Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import rows
from bitlane.backends.kernel import Kernel, Refusal, need_rows, unless
from bitlane.ops.causal_conv import Convolution
from bitlane.tensor import Tensor, ceil_div

THREADS, RUN = 128, 16


def _gate(node: Convolution, *inputs: Tensor | None) -> Refusal | None:
    fits = 1 < node.taps.shape[1] <= RUN
    return unless(fits, f"the width must be from 2 to {RUN}") or need_rows(node.out, node.taps, node.bias, *inputs)


def _launch(
    node: Convolution,
    state: Tensor,
    x: Tensor,
    new_state: Tensor | None = None,
    input_gate: Tensor | None = None,
    output_gate: Tensor | None = None,
) -> list[Launch]:
    tokens, channels = x.shape
    run = RUN if tokens > 1 else 1
    kernel = instance("layers/conv.cu", "conv", node.taps.shape[1], run, node.silu, bool(input_gate), bool(output_gate))
    operands = (*map(rows, (node.out, new_state, state, x)), x.step(1), rows(node.taps), node.bias)
    operands += (rows(input_gate), rows(output_gate))
    return [launch(kernel, (ceil_div(channels, THREADS), ceil_div(tokens, run)), THREADS, *operands, tokens, channels)]


def _gate_update(node: ops.ConvUpdate, device: Gpu) -> Refusal | None:
    return _gate(node, node.state, node.x, node.input_gate, node.output_gate)


def _plan_update(node: ops.ConvUpdate, device: Gpu) -> list[Launch]:
    return _launch(node, node.state, node.x, node.state, node.input_gate, node.output_gate)


def _gate_window(node: ops.CausalConv, device: Gpu) -> Refusal | None:
    return _gate(node, node.window)


def _plan_window(node: ops.CausalConv, device: Gpu) -> list[Launch]:
    history = node.taps.shape[1] - 1
    return _launch(node, node.window[:, :history], node.window[:, history:].T)


KERNELS = (
    Kernel("conv_update", ops.ConvUpdate, _gate_update, _plan_update),
    Kernel("causal_conv", ops.CausalConv, _gate_window, _plan_window),
)
