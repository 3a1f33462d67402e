"""prepare_attention, rope and store_cache, which are one kernel."""

from bitlane import ops
from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import cache, heads
from bitlane.backends.kernel import Kernel, Refusal, need_dense, need_rows
from bitlane.ops.prepare_attention import Preparation, in_general
from bitlane.ops.q8_cache import is_q8
from bitlane.ops.rope import Temperature
from bitlane.tensor import F16, U8, ceil_div

WARPS = 4


def _gate(given: Preparation, device: Gpu) -> Refusal | None:
    node = in_general(given)
    sources, biases, norms = zip(*node.sources, strict=True)
    return (
        need_rows(node.out, node.frequencies, *sources, *norms)
        or need_dense(*biases)
        or need_dense(node.keys, node.values, dtypes=[F16, U8])
    )


def _plan(given: Preparation, device: Gpu) -> list[Launch]:
    node = in_general(given)
    present = [x for x, _, _ in node.sources if x]
    pairs, has_biases = node.frequencies.size if node.frequencies else 0, any(bias for _, bias, _ in node.sources)
    constants = present[0].shape[2], pairs, node.adjacent, has_biases, WARPS, is_q8(node.keys), is_q8(node.values)
    kernel = instance("layers/prepare_attention.cu", "prepare_attention", *constants)
    grid = (node.batch.rows, ceil_div(sum(x.shape[1] for x in present), WARPS))
    results = heads(node.out), cache(node.keys), cache(node.values)
    sources = ((heads(x), bias, norm, x.shape[1] if x else 0) for x, bias, norm in node.sources)
    rotation = node.frequencies, float(node.magnitude), (node.temperature or Temperature()).argument
    return [launch(kernel, grid, WARPS * WARP, *results, *sources, *rotation, node.batch.argument, float(node.eps))]


KERNELS = (
    Kernel("prepare_attention", ops.PrepareAttention, _gate, _plan),
    Kernel("rope", ops.Rope, _gate, _plan),
    Kernel("store_cache", ops.StoreCache, _gate, _plan),
)
