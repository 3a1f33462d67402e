"""Choosing the best few: a token's experts, and the next token."""

from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.cpu.layers.views import rows, tasks_for
from bitlane.backends.kernel import Kernel, Refusal, need_rows
from bitlane.ops import Route, Sample, Take
from bitlane.tensor import I32


def _route_gate(node: Route, cpu: Cpu) -> Refusal | None:
    return need_rows(node.shares, node.logits, node.logit_bias, node.choice_bias) or need_rows(node.ids, dtypes=(I32,))


def _route_plan(node: Route, cpu: Cpu) -> list[Call]:
    tasks = tasks_for(cpu, node.logits.shape[0], node.logits.size)
    matrices = map(rows, (node.ids, node.shares, node.logits))
    scoring = node.logit_bias, node.choice_bias, node.sigmoids, node.normalized, float(node.scale)
    return [call("route", tasks, *matrices, scoring, *node.logits.shape, node.ids.shape[1])]


def _sample_gate(node: Sample, cpu: Cpu) -> Refusal | None:
    return need_rows(node.logits) or need_rows(node.out, dtypes=(I32,))


def _sample_plan(node: Sample, cpu: Cpu) -> list[Call]:
    count, vocabulary = node.logits.shape
    return [call("sample", count, node.out, rows(node.logits), node.draws, vocabulary)]


def _take_gate(node: Take, cpu: Cpu) -> Refusal | None:
    return need_rows(node.out, node.values, node.places, node.others, dtypes=(I32,))


def _take_plan(node: Take, cpu: Cpu) -> list[Call]:
    return [call("take", 1, node.out, node.values, node.places, node.others, node.out.size)]


KERNELS = (
    Kernel("route", Route, _route_gate, _route_plan),
    Kernel("sample", Sample, _sample_gate, _sample_plan),
    Kernel("take", Take, _take_gate, _take_plan),
)
