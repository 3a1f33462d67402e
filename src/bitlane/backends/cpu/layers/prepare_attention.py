"""prepare_attention, and rope and store_cache, which are each one part of it."""

from bitlane import ops
from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.cpu.layers.views import cache, heads, tasks_for
from bitlane.backends.kernel import Kernel, Refusal, need_dense, need_rows
from bitlane.ops.prepare_attention import Preparation, in_general
from bitlane.ops.rope import Temperature
from bitlane.tensor import F16, U8


def _gate(given: Preparation, cpu: Cpu) -> Refusal | None:
    node = in_general(given)
    sources, biases, norms = zip(*node.sources, strict=True)
    return (
        need_rows(node.out, node.frequencies, *sources, *norms)
        or need_dense(*biases)
        or need_dense(node.keys, node.values, dtypes=(F16, U8))
    )


def _plan(given: Preparation, cpu: Cpu) -> list[Call]:
    node = in_general(given)
    first = next(x for x, _, _ in node.sources if x)
    results = heads(node.out), cache(node.keys), cache(node.values)
    sources = ((heads(x), x.shape[1] if x else 0, bias, norm) for x, bias, norm in node.sources)
    rotation = node.frequencies, node.frequencies.size if node.frequencies else 0, node.adjacent, float(node.magnitude)
    rest = (node.temperature or Temperature()).argument, node.batch.argument, first.shape[2], float(node.eps)
    return [call("prepare_attention", tasks_for(cpu, node.batch.rows, first.size), *results, *sources, rotation, *rest)]


KERNELS = (
    Kernel("prepare_attention", ops.PrepareAttention, _gate, _plan),
    Kernel("rope", ops.Rope, _gate, _plan),
    Kernel("store_cache", ops.StoreCache, _gate, _plan),
)
