"""A few tokens, or any mixture of experts, times dense weights."""

from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.mul_mat import operands
from bitlane.backends.kernel import Kernel, Refusal, unless
from bitlane.ops import MulMat, MulMatIndexed
from bitlane.ops.mul_mat import Projection
from bitlane.tensor import ceil_div

MOST_TOKENS, MOST_WARPS, ROWS, TOKENS_AT_ONCE = 4, 8, 4, 4


def gate(node: Projection, device: Gpu) -> Refusal | None:
    few = isinstance(node, MulMatIndexed) or operands.pairs_of(node) <= MOST_TOKENS
    return (
        unless(not operands.is_packed(node), "the weights are packed")
        or unless(few, f"it takes at most {MOST_TOKENS} tokens")
        or operands.need_operands(node)
    )


def plan(node: Projection, device: Gpu) -> list[Launch]:
    pairs = operands.pairs_of(node)
    tokens = 1 if isinstance(node, MulMatIndexed) or pairs == 1 else TOKENS_AT_ONCE
    batches, warps = ceil_div(pairs, tokens), min(MOST_WARPS, node.x.shape[-1] // (8 * WARP) or 1)
    layers = ceil_div(batches, operands.GRID_Y_LIMIT)
    launches = []
    for alike in operands.by_kind(node):
        kind, blocks = operands.kind_of(alike[0].weight), [ceil_div(product.rows, ROWS) for product in alike]
        launches.append(
            launch(
                instance("mul_mat/dense_mat_vec.cu", "dense_mat_vec", kind, ROWS, tokens, MOST_WARPS),
                (sum(blocks), ceil_div(batches, layers), layers),
                warps * WARP,
                *(operands.products(node, alike, blocks), operands.activation(node), operands.routing(node), pairs),
            )
        )
    return launches


KERNELS = (Kernel("dense_mat_vec", MulMat, gate, plan), Kernel("dense_mat_vec", MulMatIndexed, gate, plan))
