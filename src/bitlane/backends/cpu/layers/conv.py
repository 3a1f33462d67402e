"""The short causal convolution, over a window or straight from its states."""

from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.cpu.layers.views import rows, tasks_for_channels
from bitlane.backends.kernel import Kernel, Refusal, need_dense, need_rows, unless
from bitlane.backends.steps import Argument
from bitlane.ops import CausalConv, ConvUpdate
from bitlane.ops.causal_conv import Convolution
from bitlane.tensor import Tensor

MAX_WIDTH = 16


def _gate(node: Convolution) -> Refusal | None:
    return (
        unless(node.taps.shape[1] <= MAX_WIDTH, f"it has more than {MAX_WIDTH} taps")
        or need_dense(node.states, node.taps, node.bias)
        or need_rows(node.out)
    )


def _launch(node: Convolution, cpu: Cpu, output_gate: Tensor | None, *inputs: Argument) -> list[Call]:
    operands = rows(node.out), rows(output_gate), node.taps, node.bias, node.states, node.batch.argument
    tasks = tasks_for_channels(cpu, node.taps.shape[0], node.out.size + node.taps.size)
    return [call(node.NAME, tasks, (*operands, node.silu, *node.taps.shape), *inputs)]


def _window_gate(node: CausalConv, cpu: Cpu) -> Refusal | None:
    return _gate(node) or need_rows(node.window)


def _window_plan(node: CausalConv, cpu: Cpu) -> list[Call]:
    return _launch(node, cpu, None, rows(node.window))


def _update_gate(node: ConvUpdate, cpu: Cpu) -> Refusal | None:
    return _gate(node) or need_rows(node.x, node.input_gate, node.output_gate)


def _update_plan(node: ConvUpdate, cpu: Cpu) -> list[Call]:
    return _launch(node, cpu, node.output_gate, rows(node.x), rows(node.input_gate))


KERNELS = (
    Kernel("causal_conv", CausalConv, _window_gate, _window_plan),
    Kernel("conv_update", ConvUpdate, _update_gate, _update_plan),
)
