"""A few tokens, or any mixture of experts, times dense weights."""

from collections.abc import Sequence

from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.mul_mat import operands
from bitlane.backends.gpu.mul_mat.operands import Product
from bitlane.backends.kernel import Kernel, Refusal, need_rows, unless
from bitlane.ops import MulMat, MulMatIndexed
from bitlane.ops.mul_mat import Projection
from bitlane.quants import Packed, is_quantized
from bitlane.tensor import FLOATS, Tensor, ceil_div, round_up
from bitlane.tensor.dtypes import NATIVE_NAMES

MOST_WARPS, ROWS, FLOAT8_ROWS = 8, 4, 8
# Every token reads the weights again, from L2. Up to this many weights in all, that beats the launches of BLAS.
MOST_WEIGHTS_READ = 4 << 20


def gate(node: Projection, device: Gpu) -> Refusal | None:
    pairs, k = operands.pairs_of(node), round_up(node.x.shape[-1], 8 * WARP)
    few = pairs == 1 or pairs * k * sum(weight.shape[-2] for weight in node.weights) <= MOST_WEIGHTS_READ
    return (
        unless(not any(map(is_quantized, node.weights)), "the weights are quantized")
        or unless(few or isinstance(node, MulMatIndexed), "it takes one token, or a few with small weights")
        or operands.need_operands(node)
    )


def _matrix(node: Projection, alike: Sequence[Product]) -> str:
    weights = [product.weight for product in alike if isinstance(product.weight, Tensor)]
    refusal = operands.need_aligned_operands(node) or need_rows(*weights, dtypes=FLOATS, alignment=16)
    return (
        "Rows" if refusal or node.x.shape[-1] % 8 or not node.x.size else f"AlignedRows<{NATIVE_NAMES[node.x.dtype]}>"
    )


def plan(node: Projection, device: Gpu) -> list[Launch]:
    pairs, warps = operands.pairs_of(node), min(MOST_WARPS, node.x.shape[-1] // (8 * WARP) or 1)
    layers = ceil_div(pairs, operands.GRID_Y_LIMIT)
    launches = []
    for alike in operands.by_kind(node):
        kind, rows = operands.kind_of(alike[0].weight), FLOAT8_ROWS if isinstance(alike[0].weight, Packed) else ROWS
        blocks = [ceil_div(product.rows, rows) for product in alike]
        launches.append(
            launch(
                instance("mul_mat/dense_mat_vec.cu", "dense_mat_vec", kind, _matrix(node, alike), rows, MOST_WARPS),
                (sum(blocks), ceil_div(pairs, layers), layers),
                warps * WARP,
                *(operands.products(node, alike, blocks), operands.activation(node), operands.routing(node), pairs),
            )
        )
    return launches


KERNELS = (Kernel("dense_mat_vec", MulMat, gate, plan), Kernel("dense_mat_vec", MulMatIndexed, gate, plan))
