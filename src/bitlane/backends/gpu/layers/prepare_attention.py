"""prepare_attention, rope and store_cache, which are one kernel."""

from bitlane import ops
from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import heads
from bitlane.backends.kernel import Kernel, Refusal, need_rows
from bitlane.tensor import F16, Tensor, ceil_div

WARPS = 4
# A source, its norm, and where its result goes.
Stream = tuple[Tensor | None, Tensor | None, Tensor | None]
ABSENT: Stream = (None, None, None)


def _launch(
    position: Tensor,
    q: Stream = ABSENT,
    k: Stream = ABSENT,
    v: Stream = ABSENT,
    frequencies: Tensor | None = None,
    adjacent: bool = False,
    eps: float = 0.0,
) -> list[Launch]:
    present = [x for x, _, _ in (q, k, v) if x]
    tokens, _, size = present[0].shape
    pairs = frequencies.size if frequencies else 0
    kernel = instance("layers/prepare_attention.cu", "prepare_attention", size, pairs, adjacent, WARPS)
    grid = (tokens, ceil_div(sum(x.shape[1] for x in present), WARPS))
    results = (heads(result) for _, _, result in (q, k, v))
    sources = ((heads(x), norm, x.shape[1] if x else 0) for x, norm, _ in (q, k, v))
    return [launch(kernel, grid, WARPS * WARP, *results, *sources, frequencies, position, float(eps))]


def _gate_all(node: ops.PrepareAttention, device: Gpu) -> Refusal | None:
    floats = (node.out, node.q, node.k, node.v, node.frequencies, node.q_norm, node.k_norm)
    return need_rows(*floats) or need_rows(node.keys, node.values, dtypes=[F16])


def _plan_all(node: ops.PrepareAttention, device: Gpu) -> list[Launch]:
    q, k, v = (node.q, node.q_norm, node.out), (node.k, node.k_norm, node.keys), (node.v, None, node.values)
    return _launch(node.position, q, k, v, node.frequencies, node.adjacent, node.eps)


def _gate_rope(node: ops.Rope, device: Gpu) -> Refusal | None:
    return need_rows(node.out, node.x, node.frequencies)


def _plan_rope(node: ops.Rope, device: Gpu) -> list[Launch]:
    return _launch(node.position, q=(node.x, None, node.out), frequencies=node.frequencies, adjacent=node.adjacent)


def _gate_store(node: ops.StoreCache, device: Gpu) -> Refusal | None:
    return need_rows(node.x) or need_rows(node.cache, dtypes=[F16])


def _plan_store(node: ops.StoreCache, device: Gpu) -> list[Launch]:
    return _launch(node.position, v=(node.x, None, node.cache))


KERNELS = (
    Kernel("prepare_attention", ops.PrepareAttention, _gate_all, _plan_all),
    Kernel("rope", ops.Rope, _gate_rope, _plan_rope),
    Kernel("store_cache", ops.StoreCache, _gate_store, _plan_store),
)
