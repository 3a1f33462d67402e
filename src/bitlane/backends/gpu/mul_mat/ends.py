"""The launches before and after a product by BLAS, and its scratch."""

from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.mul_mat import operands
from bitlane.backends.gpu.mul_mat.operands import rows
from bitlane.ops import Projection
from bitlane.tensor import F16, DType, Tensor, ceil_div, round_up

RUN = 8  # values that a thread takes at once


def scratch(count: int, width: int, dtype: DType) -> Tensor:
    """Rows of whole runs, which are aligned as the fastest kernels want them."""
    return Tensor.empty((count, round_up(width, RUN)), dtype)[:, :width]


def _threads(width: int, most: int) -> int:
    return min(most, round_up(ceil_div(width, RUN), WARP))


def activate(node: Projection, device: Gpu, out: Tensor) -> tuple[Launch, Tensor | None]:
    """Fill the rows of out with the node's activation. In f16, they come with scales."""
    count, width = out.shape
    scales = Tensor.empty((count,)) if out.dtype == F16 else None
    is_few = not node.family and count <= 2 * device.target.multiprocessors  # the threads decide the order of sums
    threads = _threads(width, 1024 if is_few else 256)
    kernel = instance("mul_mat/activate.cu", "activate")
    return launch(kernel, count, threads, rows(out), scales, operands.activation(node), width), scales


def finish(out: Tensor, sums: Tensor, scales: Tensor | None = None, residual: Tensor | None = None) -> Launch:
    """`sums` is float32 scratch."""
    (count, width), threads = out.shape, _threads(out.shape[1], 128)
    grid = count, min(ceil_div(width, RUN * threads), operands.GRID_Y_LIMIT)
    arguments = rows(out), rows(sums), scales, rows(residual), width
    return launch(instance("mul_mat/finish.cu", "finish"), grid, threads, *arguments)
