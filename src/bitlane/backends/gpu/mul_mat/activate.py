"""The activation in the type that a large product takes."""

from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.mul_mat import operands
from bitlane.ops import Projection
from bitlane.tensor import F16, Tensor, ceil_div, round_up


def activate(
    node: Projection, device: Gpu, out: Tensor, counters: Tensor | None = None
) -> tuple[Launch, Tensor | None]:
    """Fill the rows of out, and clear the counters. In f16, the rows come with scales."""
    count, width = out.shape
    scales = Tensor.empty((count,)) if out.dtype == F16 else None
    most_threads = 1024 if count <= 2 * device.target.multiprocessors else 256
    step = launch(
        instance("mul_mat/activate.cu", "activate"),
        count,
        min(most_threads, round_up(ceil_div(width, 8), WARP)),
        *(operands.rows(out), scales, operands.activation(node), width, counters, counters.size if counters else 0),
    )
    return step, scales
