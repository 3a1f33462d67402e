"""Choosing the best few: a token's experts, and the candidates for the next token."""

from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.cpu.layers.views import rows, tasks_for
from bitlane.backends.kernel import Kernel, Refusal, need_rows
from bitlane.ops import Route, TopK
from bitlane.tensor import I32


def _route_gate(node: Route, cpu: Cpu) -> Refusal | None:
    return need_rows(node.shares, node.logits) or need_rows(node.ids, dtypes=(I32,))


def _route_plan(node: Route, cpu: Cpu) -> list[Call]:
    tasks = tasks_for(cpu, node.logits.shape[0], node.logits.size)
    matrices = map(rows, (node.ids, node.shares, node.logits))
    return [call("route", tasks, *matrices, *node.logits.shape, node.ids.shape[1])]


def _top_k_gate(node: TopK, cpu: Cpu) -> Refusal | None:
    return need_rows(node.scores, node.logits, node.penalties) or need_rows(node.ids, dtypes=(I32,))


def _top_k_plan(node: TopK, cpu: Cpu) -> list[Call]:
    return [call("top_k", 1, node.scores, node.ids, node.logits, node.penalties, node.logits.size, node.ids.size)]


KERNELS = (Kernel("route", Route, _route_gate, _route_plan), Kernel("top_k", TopK, _top_k_gate, _top_k_plan))
