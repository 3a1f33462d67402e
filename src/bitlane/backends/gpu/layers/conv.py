"""conv_update and causal_conv, which are one kernel."""

from bitlane import ops
from bitlane.backends.gpu.device import Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import heads, rows
from bitlane.backends.kernel import Kernel, Refusal, need_rows, unless
from bitlane.ops.causal_conv import Convolution
from bitlane.tensor import Tensor, ceil_div

THREADS, RUN, DECODE_RUN = 128, 16, 4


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
    run, pieces = (1 if batch.rows == 1 else DECODE_RUN, batch.spans) if is_decode else (RUN, batch.most_pieces(RUN))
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
