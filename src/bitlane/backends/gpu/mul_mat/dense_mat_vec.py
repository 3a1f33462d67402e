"""A few tokens, or any mixture of experts, times dense weights."""

from collections.abc import Sequence

from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.mul_mat import known, operands
from bitlane.backends.gpu.mul_mat.operands import Product
from bitlane.backends.kernel import Kernel, Refusal, need_rows, unless
from bitlane.ops import MulMat, MulMatIndexed
from bitlane.ops.family import Family
from bitlane.ops.mul_mat import Projection
from bitlane.quants import Packed, is_quantized
from bitlane.tensor import FLOATS, Tensor, ceil_div, round_up
from bitlane.tensor.dtypes import NATIVE_NAMES

MOST_WARPS, ROWS, FLOAT8_ROWS, TOKENS = 8, 4, 8, 4
# Every token reads the weights again, from L2. Up to this many weights in all, that beats the launches of BLAS.
MOST_WEIGHTS_READ = 4 << 20


def _is_few(node: Projection) -> bool:
    pairs, k = operands.pairs_of(node), round_up(node.x.shape[-1], 8 * WARP)
    return pairs == 1 or pairs * k * sum(weight.shape[-2] for weight in node.weights) <= MOST_WEIGHTS_READ


def gate(node: Projection, device: Gpu) -> Refusal | None:
    # BLAS promises a row nothing, but without tensor cores of our own no other kernel reads a prompt fast enough.
    repeats = node.family is Family.DECODE or (node.family is Family.PREFILL and device.target.has_mma)
    takes = isinstance(node, MulMatIndexed) or repeats or (not node.family and _is_few(node))
    return (
        unless(not any(map(is_quantized, node.weights)), "the weights are quantized")
        or unless(takes, "it takes one token, or a few with small weights")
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
    tokens = TOKENS if pairs > 2 and isinstance(node, MulMat) else 1
    batches = ceil_div(pairs, tokens)
    layers = ceil_div(batches, operands.GRID_Y_LIMIT)
    launches = []
    for alike in operands.by_kind(node):
        kind, rows = operands.kind_of(alike[0].weight), FLOAT8_ROWS if isinstance(alike[0].weight, Packed) else ROWS
        blocks = [ceil_div(product.rows, rows) for product in alike]
        has = known.has(**known.of_activation(node), **known.of_results(node, alike))
        constants = kind, _matrix(node, alike), rows, tokens, MOST_WARPS, has
        launches.append(
            launch(
                instance("mul_mat/dense_mat_vec.cu", "dense_mat_vec", *constants),
                (sum(blocks), ceil_div(batches, layers), layers),
                warps * WARP,
                *(operands.products(node, alike, blocks), operands.activation(node), operands.routing(node), pairs),
            )
        )
    return launches


KERNELS = (Kernel("dense_mat_vec", MulMat, gate, plan), Kernel("dense_mat_vec", MulMatIndexed, gate, plan))
