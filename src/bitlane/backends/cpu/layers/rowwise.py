"""Ops that make each row of their result from the same row of their operands."""

from typing import Any

from bitlane import ops
from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.cpu.layers.views import heads, rows, tasks_for
from bitlane.backends.kernel import Kernel, Refusal, need_rows, unless
from bitlane.ops.elementwise import Elementwise


def _norm_gate(node: ops.RmsNorm, cpu: Cpu) -> Refusal | None:
    return unless(node.x.ndim in (2, 3), "it takes two or three axes") or need_rows(node.out, node.x, node.weight)


def _norm_plan(node: ops.RmsNorm, cpu: Cpu) -> list[Call]:
    out, x = (tensor.reshape(tensor.shape[0], -1, node.weight.size) for tensor in (node.out, node.x))
    tasks = tasks_for(cpu, x.shape[0] * x.shape[1], x.size)
    return [call("rms_norm", tasks, heads(out), heads(x), node.weight, *x.shape, float(node.eps))]


def _elementwise_gate(node: Elementwise, cpu: Cpu) -> Refusal | None:
    return unless(node.out.ndim == 2, "it takes matrices") or need_rows(node.out, node.a, node.b)


def _elementwise_plan(node: Elementwise, cpu: Cpu) -> list[Call]:
    tasks = tasks_for(cpu, node.out.shape[0], node.out.size)
    return [call(node.NAME, tasks, rows(node.out), rows(node.a), rows(node.b), *node.out.shape)]


def _mix_gate(node: ops.MixExperts, cpu: Cpu) -> Refusal | None:
    return need_rows(node.out, node.routed, node.shares, node.shared, node.shared_gate, node.residual)


def _mix_plan(node: ops.MixExperts, cpu: Cpu) -> list[Call]:
    tasks = tasks_for(cpu, node.out.shape[0], node.routed.size)
    others = map(rows, (node.shares, node.shared, node.shared_gate, node.residual))
    return [call("mix_experts", tasks, rows(node.out), heads(node.routed), *others, *node.routed.shape)]


KERNELS: tuple[Kernel[Any, Cpu], ...] = (
    Kernel("rms_norm", ops.RmsNorm, _norm_gate, _norm_plan),
    *(Kernel(op.NAME, op, _elementwise_gate, _elementwise_plan) for op in (ops.Add, ops.Mul, ops.SiluMul)),
    Kernel("mix_experts", ops.MixExperts, _mix_gate, _mix_plan),
)
