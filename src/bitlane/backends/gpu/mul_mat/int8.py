"""What the products with int8 activations share."""

from bitlane.backends.gpu.device import WARP, Launch, instance, launch
from bitlane.backends.gpu.mul_mat import known, operands, tiles
from bitlane.backends.kernel import Refusal, unless
from bitlane.backends.steps import Argument
from bitlane.ops import Family, Projection
from bitlane.tensor import ceil_div

STEP_BYTES = 304  # of int8.h's TokenStep
QUANTIZE_WARPS = 4
MOST_K = 1 << 17  # the error of exact.h's sums grows with k, and here passes that of the activations


def need_tiles(node: Projection) -> Refusal | None:
    return (
        unless(operands.is_tiled(node), "the weights are floats")
        or unless(node.family is not Family.PREFILL, "it is for replies")
        or unless(node.x.shape[-1] <= MOST_K, f"it takes k up to {MOST_K}")
    )


def quantize(function: str, node: Projection, rows: int, *arguments: Argument) -> Launch:
    grid = ceil_div(tiles.steps_of(node.x.shape[-1]), QUANTIZE_WARPS), rows
    kernel = instance("mul_mat/quantize.cu", function, node.x.dtype, known.has(**known.of_activation(node)))
    return launch(kernel, grid, QUANTIZE_WARPS * WARP, *arguments)
