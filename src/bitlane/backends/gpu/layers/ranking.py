"""Kernels that pick the best few: route and sample, and take, which passes tokens on."""

import math

from bitlane import ops
from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import rows
from bitlane.backends.kernel import Kernel, Refusal, need_rows, unless
from bitlane.ops.sample import MAX_CANDIDATES
from bitlane.tensor import I32, U8, Role, Tensor, ceil_div

SAMPLE_THREADS, CANDIDATE_BYTES = 1024, 8
FEWEST_OWNED, MOST_OWNED = 4, 12  # candidates of a thread; half of a block's must fit in shared memory


def _gate_route(node: ops.Route, device: Gpu) -> Refusal | None:
    return (
        unless(node.ids.shape[1] <= WARP, f"more than {WARP} experts are used")
        or need_rows(node.shares, node.logits, node.logit_bias, node.choice_bias)
        or need_rows(node.ids, dtypes=[I32])
    )


def _plan_route(node: ops.Route, device: Gpu) -> list[Launch]:
    tokens, experts = node.logits.shape
    kernel = instance("layers/route.cu", "route", experts, node.sigmoids)
    scoring = node.logit_bias, node.choice_bias, node.ids.shape[1], node.normalized, float(node.scale)
    return [launch(kernel, tokens, WARP, rows(node.ids), rows(node.shares), rows(node.logits), *scoring)]


def _owned(vocabulary: int) -> int:
    """Enough that one block can hold what all the blocks keep."""
    owned = max(FEWEST_OWNED, math.isqrt(vocabulary * MAX_CANDIDATES) // SAMPLE_THREADS)
    return owned + (ceil_div(vocabulary, owned * SAMPLE_THREADS) * MAX_CANDIDATES > owned * SAMPLE_THREADS)


def _gate_sample(node: ops.Sample, device: Gpu) -> Refusal | None:
    return (
        unless(_owned(node.logits.shape[1]) <= MOST_OWNED, "the vocabulary is too large")
        or need_rows(node.logits)
        or need_rows(node.out, dtypes=[I32])
    )


def _plan_sample(node: ops.Sample, device: Gpu) -> list[Launch]:
    count, vocabulary = node.logits.shape
    owned = _owned(vocabulary)
    blocks = ceil_div(vocabulary, owned * SAMPLE_THREADS)
    lists = Tensor.empty((count, blocks, MAX_CANDIDATES, CANDIDATE_BYTES), U8)
    # Every launch leaves them at zero. They are its own, as other models may run at the same time.
    arrivals = device.zeros((count,), I32, Role.PORT)
    operands = (node.out, rows(node.logits), node.draws, lists, arrivals, vocabulary)
    kernel, shared = instance("layers/sample.cu", "sample", owned), owned * SAMPLE_THREADS // 2 * CANDIDATE_BYTES
    return [launch(kernel, (blocks, count), SAMPLE_THREADS, *operands, shared=shared)]


def _gate_take(node: ops.Take, device: Gpu) -> Refusal | None:
    return need_rows(node.out, node.values, node.places, node.others, dtypes=[I32])


def _plan_take(node: ops.Take, device: Gpu) -> list[Launch]:
    operands = node.out, node.values, node.places, node.others, node.out.size
    return [launch(instance("layers/take.cu", "take", WARP), ceil_div(node.out.size, WARP), WARP, *operands)]


KERNELS = (
    Kernel("route", ops.Route, _gate_route, _plan_route),
    Kernel("sample", ops.Sample, _gate_sample, _plan_sample),
    Kernel("take", ops.Take, _gate_take, _plan_take),
)
