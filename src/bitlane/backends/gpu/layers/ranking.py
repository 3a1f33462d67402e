"""Kernels that pick the best few: route and top_k."""

import math

import numpy as np

from bitlane import ops
from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import rows
from bitlane.backends.kernel import Kernel, Refusal, need_rows, unless
from bitlane.ops.top_k import MAX_CANDIDATES
from bitlane.tensor import I32, U8, Tensor, ceil_div

TOP_K_THREADS, CANDIDATE_BYTES = 1024, 8
FEWEST_OWNED, MOST_OWNED = 4, 12  # candidates of a thread; half of a block's must fit in shared memory


def _gate_route(node: ops.Route, device: Gpu) -> Refusal | None:
    return (
        unless(node.ids.shape[1] <= WARP, f"more than {WARP} experts are used")
        or need_rows(node.shares, node.logits)
        or need_rows(node.ids, dtypes=[I32])
    )


def _plan_route(node: ops.Route, device: Gpu) -> list[Launch]:
    tokens, experts = node.logits.shape
    kernel = instance("layers/route.cu", "route", experts)
    return [launch(kernel, tokens, WARP, rows(node.ids), rows(node.shares), rows(node.logits), node.ids.shape[1])]


def _owned(vocabulary: int) -> int:
    """Enough that one block can hold what all the blocks keep."""
    owned = max(FEWEST_OWNED, math.isqrt(vocabulary * MAX_CANDIDATES) // TOP_K_THREADS)
    return owned + (ceil_div(vocabulary, owned * TOP_K_THREADS) * MAX_CANDIDATES > owned * TOP_K_THREADS)


def _gate_top_k(node: ops.TopK, device: Gpu) -> Refusal | None:
    return (
        unless(_owned(node.logits.size) <= MOST_OWNED, "the vocabulary is too large")
        or need_rows(node.scores, node.logits, node.penalties)
        or need_rows(node.ids, dtypes=[I32])
    )


def _plan_top_k(node: ops.TopK, device: Gpu) -> list[Launch]:
    vocabulary, owned = node.logits.size, _owned(node.logits.size)
    blocks = ceil_div(vocabulary, owned * TOP_K_THREADS)
    lists = Tensor.empty((blocks, MAX_CANDIDATES, CANDIDATE_BYTES), U8)
    # Every launch leaves it at zero, so all that run on one stream can share it.
    arrivals = device.constant("top_k arrivals", lambda: np.zeros(1, np.int32))
    operands = (node.scores, node.ids, node.logits, node.penalties, lists, arrivals)
    kernel, shared = instance("layers/top_k.cu", "top_k", owned), owned * TOP_K_THREADS // 2 * CANDIDATE_BYTES
    return [launch(kernel, blocks, TOP_K_THREADS, *operands, vocabulary, node.ids.size, shared=shared)]


KERNELS = (Kernel("route", ops.Route, _gate_route, _plan_route), Kernel("top_k", ops.TopK, _gate_top_k, _plan_top_k))
