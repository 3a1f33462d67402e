"""Ops that make each row of their result from the same row of their operands."""

from typing import Any

from bitlane import ops
from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.cpu.layers.views import heads, rows, tasks_for, tasks_for_channels
from bitlane.backends.kernel import Kernel, Refusal, need_rows, unless
from bitlane.ops.elementwise import ELEMENTWISE, Elementwise
from bitlane.tensor import I32


def _norm_gate(node: ops.RmsNorm, cpu: Cpu) -> Refusal | None:
    floats = node.out, node.x, node.weight, node.residual, node.factor
    return unless(node.x.ndim in (2, 3), "it takes two or three axes") or need_rows(*floats)


def _norm_plan(node: ops.RmsNorm, cpu: Cpu) -> list[Call]:
    shape = tokens, head_count, _ = node.as_heads(node.x).shape
    out, x, residual = (heads(tensor and node.as_heads(tensor)) for tensor in (node.out, node.x, node.residual))
    weight, tasks = rows(node.weight.broadcast_to(shape[1:])), tasks_for(cpu, tokens * head_count, node.x.size)
    return [call("rms_norm", tasks, out, x, weight, residual, node.factor, *shape, float(node.eps))]


def _layer_norm_gate(node: ops.LayerNorm, cpu: Cpu) -> Refusal | None:
    return need_rows(node.out, node.x, node.weight, node.bias)


def _layer_norm_plan(node: ops.LayerNorm, cpu: Cpu) -> list[Call]:
    operands = rows(node.out), rows(node.x), node.weight, node.bias, *node.x.shape, float(node.eps)
    return [call("layer_norm", tasks_for(cpu, node.x.shape[0], node.x.size), *operands)]


def _elementwise_gate(node: Elementwise, cpu: Cpu) -> Refusal | None:
    b = node.b[..., :1] if node.b_is_scalar else node.b
    return unless(node.out.ndim == 2, "it takes matrices") or need_rows(node.out, node.a, b)


def _elementwise_plan(node: Elementwise, cpu: Cpu) -> list[Call]:
    tasks = tasks_for(cpu, node.out.shape[0], node.out.size)
    return [call(node.NAME, tasks, rows(node.out), rows(node.a), rows(node.b), node.b_is_scalar, *node.out.shape)]


def _swiglu_gate(node: ops.ClampedSwiglu, cpu: Cpu) -> Refusal | None:
    floats = node.out, node.gate, node.x, node.gate_biases, node.x_biases
    return need_rows(*floats) or need_rows(node.ids, dtypes=(I32,))


def _swiglu_plan(node: ops.ClampedSwiglu, cpu: Cpu) -> list[Call]:
    operands = *map(rows, (node.out, node.gate, node.x)), node.ids, rows(node.gate_biases), rows(node.x_biases)
    tasks = tasks_for(cpu, node.out.shape[0], node.out.size)
    return [call("clamped_swiglu", tasks, *operands, float(node.limit), float(node.steepness), *node.out.shape)]


def _mix_gate(node: ops.MixExperts, cpu: Cpu) -> Refusal | None:
    floats = node.out, node.routed, node.shares, node.shared, node.shared_gate, node.residual, node.scales, node.biases
    return need_rows(*floats) or need_rows(node.ids, dtypes=(I32,))


def _mix_plan(node: ops.MixExperts, cpu: Cpu) -> list[Call]:
    tasks = tasks_for(cpu, node.out.shape[0], node.routed.size)
    others = map(rows, (node.shares, node.shared, node.shared_gate, node.residual))
    terms = rows(node.ids), rows(node.scales), rows(node.biases)
    return [call("mix_experts", tasks, rows(node.out), heads(node.routed), *others, terms, *node.routed.shape)]


def _low_rank_gate(node: ops.AddLowRank, cpu: Cpu) -> Refusal | None:
    return need_rows(*node.outs, *node.bases, *node.xs, *node.factors, node.residual)


def _low_rank_plan(node: ops.AddLowRank, cpu: Cpu) -> list[Call]:
    calls = []
    for out, base, x, factor in node.updates():
        tasks = tasks_for_channels(cpu, out.shape[1], out.size + factor.size)
        calls.append(call(node.NAME, tasks, *map(rows, (out, base, x, factor, node.residual)), *out.shape, x.shape[1]))
    return calls


KERNELS: tuple[Kernel[Any, Cpu], ...] = (
    Kernel("rms_norm", ops.RmsNorm, _norm_gate, _norm_plan),
    Kernel("layer_norm", ops.LayerNorm, _layer_norm_gate, _layer_norm_plan),
    *(Kernel(op.NAME, op, _elementwise_gate, _elementwise_plan) for op in ELEMENTWISE),
    Kernel("clamped_swiglu", ops.ClampedSwiglu, _swiglu_gate, _swiglu_plan),
    Kernel("mix_experts", ops.MixExperts, _mix_gate, _mix_plan),
    Kernel("add_low_rank", ops.AddLowRank, _low_rank_gate, _low_rank_plan),
)
