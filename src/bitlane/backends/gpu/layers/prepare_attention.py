"""prepare_attention, rope and store_cache, which are one kernel."""

from bitlane import ops
from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import cache, heads
from bitlane.backends.kernel import Kernel, Refusal, need_dense, need_rows
from bitlane.tensor import F16, Tensor, ceil_div

WARPS = 4
# A source, its norm, and where its result goes.
Stream = tuple[Tensor | None, Tensor | None, Tensor | None]
ABSENT: Stream = (None, None, None)


def _launch(
    batch: ops.Batch,
    q: Stream = ABSENT,
    k: Stream = ABSENT,
    v: Stream = ABSENT,
    rope: ops.Rope | ops.PrepareAttention | None = None,
    eps: float = 0.0,
) -> list[Launch]:
    present = [x for x, _, _ in (q, k, v) if x]
    size = present[0].shape[2]
    frequencies, adjacent, magnitude = (rope.frequencies, rope.adjacent, rope.magnitude) if rope else (None, False, 1)
    pairs = frequencies.size if frequencies else 0
    kernel = instance("layers/prepare_attention.cu", "prepare_attention", size, pairs, adjacent, WARPS)
    grid = (batch.rows, ceil_div(sum(x.shape[1] for x in present), WARPS))
    results = heads(q[2]), cache(k[2]), cache(v[2])
    sources = ((heads(x), norm, x.shape[1] if x else 0) for x, norm, _ in (q, k, v))
    return [
        launch(
            kernel, grid, WARPS * WARP, *results, *sources, frequencies, float(magnitude), batch.argument, float(eps)
        )
    ]


def _gate_all(node: ops.PrepareAttention, device: Gpu) -> Refusal | None:
    floats = (node.out, node.q, node.k, node.v, node.frequencies, node.q_norm, node.k_norm)
    return need_rows(*floats) or need_dense(node.keys, node.values, dtypes=[F16])


def _plan_all(node: ops.PrepareAttention, device: Gpu) -> list[Launch]:
    q, k, v = (node.q, node.q_norm, node.out), (node.k, node.k_norm, node.keys), (node.v, None, node.values)
    return _launch(node.batch, q, k, v, node, node.eps)


def _gate_rope(node: ops.Rope, device: Gpu) -> Refusal | None:
    return need_rows(node.out, node.x, node.frequencies)


def _plan_rope(node: ops.Rope, device: Gpu) -> list[Launch]:
    return _launch(node.batch, q=(node.x, None, node.out), rope=node)


def _gate_store(node: ops.StoreCache, device: Gpu) -> Refusal | None:
    return need_rows(node.x) or need_dense(node.cache, dtypes=[F16])


def _plan_store(node: ops.StoreCache, device: Gpu) -> list[Launch]:
    return _launch(node.batch, v=(node.x, None, node.cache))


KERNELS = (
    Kernel("prepare_attention", ops.PrepareAttention, _gate_all, _plan_all),
    Kernel("rope", ops.Rope, _gate_rope, _plan_rope),
    Kernel("store_cache", ops.StoreCache, _gate_store, _plan_store),
)
