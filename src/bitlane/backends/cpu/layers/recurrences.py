"""The gated delta rule and Mamba's selective scan."""

import math

from bitlane._executor import SCRATCH_BYTES
from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.cpu.layers.views import MAX_HEAD_SIZE, heads, rows, tasks_for, tasks_for_channels
from bitlane.backends.kernel import Kernel, Refusal, need_rows, unless
from bitlane.backends.steps import Argument
from bitlane.ops import DeltaRule, SelectiveScan
from bitlane.tensor import round_up

STATE_ROWS = 4  # that a step takes at a time
LEAST_SCANNED_TOKENS = 8  # fewer do not repay the work on a whole chunk
STRIP = 32  # the scan pads a state to at most a multiple of this on each side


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
    (tokens, key_heads, _), (head_count, *sizes) = node.k.shape, node.state.shape
    held = head_count // key_heads * math.prod(round_up(size, STRIP) for size in sizes) * node.state.itemsize
    return (
        unless(tokens >= LEAST_SCANNED_TOKENS, "too few tokens")
        or unless(held <= SCRATCH_BYTES // 2, "a key head's states outgrow the scratch")
        or _delta_gate(node, cpu)
    )


def _delta_scan_plan(node: DeltaRule, cpu: Cpu) -> list[Call]:
    # Tasks that share a key head each prepare its keys and queries, so they do that only to give every thread work.
    key_heads = node.k.shape[1]
    tasks = cpu.tasks(key_heads) if key_heads % cpu.threads == 0 else cpu.threads
    return [call("delta_scan", tasks, _delta_arguments(node))]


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
