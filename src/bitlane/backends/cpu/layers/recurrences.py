"""The gated delta rule and Mamba's selective scan."""

import math

from bitlane._executor import SCRATCH_BYTES
from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.cpu.layers.views import MAX_HEAD_SIZE, heads, rows, tasks_for, tasks_for_channels
from bitlane.backends.kernel import Kernel, Refusal, need_dense, need_rows, unless
from bitlane.backends.steps import Argument
from bitlane.ops import DeltaRule, Family, SelectiveScan
from bitlane.tensor import round_up

STATE_ROWS = 4  # that a step takes at a time
STRIP = 32  # the scan pads a state to at most a multiple of this on each side


def _delta_arguments(node: DeltaRule) -> Argument:
    operands = heads(node.out), node.states, node.batch.argument, *map(heads, (node.q, node.k, node.v))
    gates = rows(node.alpha), rows(node.beta), node.rate, node.alpha_bias
    return *operands, *gates, node.k.shape[1], *node.states.shape[1:], float(node.eps)


def _delta_gate(node: DeltaRule, cpu: Cpu) -> Refusal | None:
    return (
        unless(max(node.states.shape[2:]) <= MAX_HEAD_SIZE, f"heads are wider than {MAX_HEAD_SIZE}")
        or unless(node.k.shape[2] % STATE_ROWS == 0, f"the size of a key is not a multiple of {STATE_ROWS}")
        or need_dense(node.states)
        or need_rows(node.out, node.q, node.k, node.v, node.alpha, node.beta, node.rate, node.alpha_bias)
    )


def _delta_step_plan(node: DeltaRule, cpu: Cpu) -> list[Call]:
    _, head_count, *sizes = node.states.shape
    items = node.batch.spans * head_count
    return [call("delta_step", tasks_for(cpu, items, items * math.prod(sizes)), _delta_arguments(node))]


def _delta_scan_gate(node: DeltaRule, cpu: Cpu) -> Refusal | None:
    key_heads, (_, head_count, *sizes) = node.k.shape[1], node.states.shape
    held = head_count // key_heads * math.prod(round_up(size, STRIP) for size in sizes) * node.states.itemsize
    return (
        unless(node.batch.family is Family.PREFILL, "it is for prompts")
        or unless(held <= SCRATCH_BYTES // 2, "a key head's states outgrow the scratch")
        or _delta_gate(node, cpu)
    )


def _delta_scan_plan(node: DeltaRule, cpu: Cpu) -> list[Call]:
    # Tasks that share a key head each prepare its keys and queries, so they do that only to give every thread work.
    key_heads = node.k.shape[1]
    tasks = cpu.tasks(key_heads) if key_heads % cpu.threads == 0 else cpu.threads
    return [call("delta_scan", tasks, _delta_arguments(node))]


def _selective_gate(node: SelectiveScan, cpu: Cpu) -> Refusal | None:
    floats = node.out, node.x, node.dt, node.a, node.b, node.c, node.dt_bias, node.d, node.gate
    return need_dense(node.states) or need_rows(*floats)


def _selective_plan(node: SelectiveScan, cpu: Cpu) -> list[Call]:
    _, channels, size = node.states.shape
    inputs = *map(rows, (node.x, node.dt, node.a, node.gate)), heads(node.b), heads(node.c), node.dt_bias, node.d
    tasks = tasks_for_channels(cpu, channels, node.out.size * size)
    sizes = channels, size, node.head_size, node.group_size
    operands = rows(node.out), heads(node.states), node.batch.argument, *inputs, *sizes
    return [call("selective_heads" if node.by_heads else "selective_scan", tasks, operands)]


KERNELS = (
    Kernel("delta_scan", DeltaRule, _delta_scan_gate, _delta_scan_plan),
    Kernel("delta_step", DeltaRule, _delta_gate, _delta_step_plan),
    Kernel("selective_scan", SelectiveScan, _selective_gate, _selective_plan),
)
