"""Dealing the pairs of a mixture of experts into batches that each have one expert."""

from typing import NamedTuple

from bitlane.backends.gpu.device import WARP, Launch, instance, launch
from bitlane.backends.gpu.mul_mat import operands
from bitlane.ops import MulMatIndexed, Projection
from bitlane.tensor import I32, Tensor, ceil_div

WARPS = 32


class Slots(NamedTuple):
    """Without experts there are no tables, and slots are tokens."""

    pair_of_slot: Tensor | None = None
    expert_of_batch: Tensor | None = None
    slot_of_pair: Tensor | None = None


def bins_of(node: Projection) -> int:
    """Unknown ids have a bin of their own."""
    return node.weights[0].shape[0] + 1 if isinstance(node, MulMatIndexed) else 1


def most_batches(node: Projection, size: int) -> int:
    pairs = operands.pairs_of(node)
    return min(pairs, ceil_div(pairs + (bins_of(node) - 1) * (size - 1), size))


def sort_pairs(node: Projection, size: int) -> tuple[list[Launch], Slots]:
    if not isinstance(node, MulMatIndexed):
        return [], Slots()
    pairs, batches = operands.pairs_of(node), most_batches(node, size)
    slots = Slots(*(Tensor.empty((count,), I32) for count in (batches * size, batches, pairs)))
    kernel, bins = instance("mul_mat/sort_pairs.cu", "sort_pairs", WARPS), bins_of(node)
    arguments = *slots, operands.routing(node), pairs, batches, size
    return [launch(kernel, ceil_div(bins, WARPS), WARPS * WARP, *arguments, shared=bins * I32.itemsize)], slots
