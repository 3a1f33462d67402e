"""prepare_attention, and rope and store_cache, which are each one part of it."""

from bitlane import ops
from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.cpu.layers.views import cache, heads, tasks_for
from bitlane.backends.kernel import Kernel, Refusal, need_dense, need_rows
from bitlane.backends.steps import Argument
from bitlane.tensor import F16, Tensor


def _source(x: Tensor | None = None, norm: Tensor | None = None) -> Argument:
    return heads(x), x.shape[1] if x else 0, norm


def _rotation(node: ops.Rope | ops.PrepareAttention) -> Argument:
    return node.frequencies, node.frequencies.size, node.adjacent, float(node.magnitude)


def _launch(cpu: Cpu, x: Tensor, batch: ops.Batch, *operands: Argument, eps: float = 0.0) -> list[Call]:
    rows, _, size = x.shape
    return [call("prepare_attention", tasks_for(cpu, rows, x.size), *operands, batch.argument, size, float(eps))]


def _gate(node: ops.PrepareAttention, cpu: Cpu) -> Refusal | None:
    floats = node.out, node.q, node.k, node.v, node.frequencies, node.q_norm, node.k_norm
    return need_rows(*floats) or need_dense(node.keys, node.values, dtypes=(F16,))


def _plan(node: ops.PrepareAttention, cpu: Cpu) -> list[Call]:
    results = heads(node.out), cache(node.keys), cache(node.values)
    sources = _source(node.q, node.q_norm), _source(node.k, node.k_norm), _source(node.v)
    return _launch(cpu, node.q, node.batch, *results, *sources, _rotation(node), eps=node.eps)


def _rope_gate(node: ops.Rope, cpu: Cpu) -> Refusal | None:
    return need_rows(node.out, node.x, node.frequencies)


def _rope_plan(node: ops.Rope, cpu: Cpu) -> list[Call]:
    results, sources = (heads(node.out), cache(None), cache(None)), (_source(node.x), _source(), _source())
    return _launch(cpu, node.x, node.batch, *results, *sources, _rotation(node))


def _store_gate(node: ops.StoreCache, cpu: Cpu) -> Refusal | None:
    return need_rows(node.x) or need_dense(node.cache, dtypes=(F16,))


def _store_plan(node: ops.StoreCache, cpu: Cpu) -> list[Call]:
    results, sources = (heads(None), cache(None), cache(node.cache)), (_source(), _source(), _source(node.x))
    no_rotation = (None, 0, False, 1.0)
    return _launch(cpu, node.x, node.batch, *results, *sources, no_rotation)


KERNELS = (
    Kernel("prepare_attention", ops.PrepareAttention, _gate, _plan),
    Kernel("rope", ops.Rope, _rope_gate, _rope_plan),
    Kernel("store_cache", ops.StoreCache, _store_gate, _store_plan),
)
