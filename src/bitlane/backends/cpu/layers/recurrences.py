"""The gated delta rule and Mamba's selective scan."""

from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.cpu.layers.views import MAX_HEAD_SIZE, heads, rows, tasks_for, tasks_for_channels
from bitlane.backends.kernel import Kernel, Refusal, need_rows, unless
from bitlane.backends.steps import Argument
from bitlane.ops import DeltaRule, SelectiveScan
from bitlane.tensor import Tensor, ceil_div

STATE_ROWS = 4  # that a step takes at a time
CHUNK, STRIP = 16, 32  # tokens, and the most columns of a state, that the scan takes at a time
LEAST_SCANNED_TOKENS = 8  # fewer do not repay the work on a whole chunk


def _delta_arguments(node: DeltaRule) -> Argument:
    tokens, key_heads, _ = node.k.shape
    operands = *map(heads, (node.out, node.state, node.q, node.k, node.v)), rows(node.alpha), rows(node.beta)
    return *operands, node.rate, node.alpha_bias, tokens, key_heads, *node.state.shape, float(node.eps)


def _delta_gate(node: DeltaRule, cpu: Cpu) -> Refusal | None:
    return (
        unless(max(node.state.shape[1:]) <= MAX_HEAD_SIZE, f"heads are wider than {MAX_HEAD_SIZE}")
        or unless(node.k.shape[2] % STATE_ROWS == 0, f"the size of a key is not a multiple of {STATE_ROWS}")
        or need_rows(node.out, node.state, node.q, node.k, node.v, node.alpha, node.beta, node.rate, node.alpha_bias)
    )


def _delta_step_plan(node: DeltaRule, cpu: Cpu) -> list[Call]:
    return [call("delta_step", tasks_for(cpu, node.state.shape[0], node.state.size), _delta_arguments(node))]


def _delta_scan_gate(node: DeltaRule, cpu: Cpu) -> Refusal | None:
    return unless(node.k.shape[0] >= LEAST_SCANNED_TOKENS, "too few tokens") or _delta_gate(node, cpu)


def _delta_scan_plan(node: DeltaRule, cpu: Cpu) -> list[Call]:
    (tokens, key_heads, key_size), (_, head_count, value_size) = node.k.shape, node.v.shape
    units = Tensor.empty((key_heads * ceil_div(tokens, CHUNK), 2 * CHUNK, key_size + CHUNK))
    decays, strengths = Tensor.empty(node.alpha.shape), Tensor.empty(node.beta.shape)
    arguments = _delta_arguments(node), heads(units), rows(decays), rows(strengths)
    return [
        call("delta_prepare", tasks_for(cpu, units.shape[0], units.size), *arguments),
        call("delta_scan", cpu.tasks(head_count * ceil_div(value_size, STRIP)), *arguments),
    ]


def _selective_gate(node: SelectiveScan, cpu: Cpu) -> Refusal | None:
    return need_rows(node.out, node.state, node.x, node.dt, node.a, node.b, node.c, node.dt_bias, node.d)


def _selective_plan(node: SelectiveScan, cpu: Cpu) -> list[Call]:
    tokens, channels = node.x.shape
    matrices = map(rows, (node.out, node.state, node.x, node.dt, node.a, node.b, node.c))
    tasks = tasks_for_channels(cpu, channels, tokens * node.state.size)
    return [call("selective_scan", tasks, *matrices, node.dt_bias, node.d, tokens, *node.state.shape)]


KERNELS = (
    Kernel("delta_scan", DeltaRule, _delta_scan_gate, _delta_scan_plan),
    Kernel("delta_step", DeltaRule, _delta_gate, _delta_step_plan),
    Kernel("selective_scan", SelectiveScan, _selective_gate, _selective_plan),
)
