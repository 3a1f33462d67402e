"""prepare_attention, and rope and store_cache, which are each one part of it."""

from bitlane import ops
from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.cpu.layers.views import heads, tasks_for
from bitlane.backends.kernel import Kernel, Refusal, need_rows
from bitlane.backends.steps import Argument
from bitlane.tensor import F16, I32, Tensor


def _part(to: Tensor | None = None, source: Tensor | None = None, norm: Tensor | None = None) -> Argument:
    return heads(to), heads(source), source.shape[1] if source else 0, norm


def _rotation(node: ops.Rope | ops.PrepareAttention) -> Argument:
    return node.frequencies, node.frequencies.size, node.adjacent


def _launch(cpu: Cpu, x: Tensor, position: Tensor, *parts: Argument, eps: float = 0.0) -> list[Call]:
    tokens, _, size = x.shape
    return [call("prepare_attention", tasks_for(cpu, tokens, x.size), *parts, position, tokens, size, float(eps))]


def _gate(node: ops.PrepareAttention, cpu: Cpu) -> Refusal | None:
    return (
        need_rows(node.out, node.q, node.k, node.v, node.frequencies, node.q_norm, node.k_norm)
        or need_rows(node.keys, node.values, dtypes=(F16,))
        or need_rows(node.position, dtypes=(I32,))
    )


def _plan(node: ops.PrepareAttention, cpu: Cpu) -> list[Call]:
    q, k, v = _part(node.out, node.q, node.q_norm), _part(node.keys, node.k, node.k_norm), _part(node.values, node.v)
    return _launch(cpu, node.q, node.position, q, k, v, _rotation(node), eps=node.eps)


def _rope_gate(node: ops.Rope, cpu: Cpu) -> Refusal | None:
    return need_rows(node.out, node.x, node.frequencies) or need_rows(node.position, dtypes=(I32,))


def _rope_plan(node: ops.Rope, cpu: Cpu) -> list[Call]:
    return _launch(cpu, node.x, node.position, _part(node.out, node.x), _part(), _part(), _rotation(node))


def _store_gate(node: ops.StoreCache, cpu: Cpu) -> Refusal | None:
    return need_rows(node.x) or need_rows(node.cache, dtypes=(F16,)) or need_rows(node.position, dtypes=(I32,))


def _store_plan(node: ops.StoreCache, cpu: Cpu) -> list[Call]:
    no_rotation = (None, 0, False)
    return _launch(cpu, node.x, node.position, _part(), _part(), _part(node.cache, node.x), no_rotation)


KERNELS = (
    Kernel("prepare_attention", ops.PrepareAttention, _gate, _plan),
    Kernel("rope", ops.Rope, _rope_gate, _rope_plan),
    Kernel("store_cache", ops.StoreCache, _store_gate, _store_plan),
)
