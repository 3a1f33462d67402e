"""Large batches: weights are decoded to 16 bits a panel at a time, and the vendor's BLAS multiplies them."""

from collections.abc import Iterator

from bitlane.backends.gpu.device import Gpu, gemm
from bitlane.backends.gpu.mul_mat import operands
from bitlane.backends.gpu.mul_mat.decode import decode_rows
from bitlane.backends.gpu.mul_mat.ends import activate, finish, scratch
from bitlane.backends.kernel import Kernel, Refusal
from bitlane.backends.steps import Step
from bitlane.ops import MulMat, Operand
from bitlane.tensor import BF16, F16, F32, DType, Tensor, ceil_div, round_up

PANEL_BYTES, PANEL_ROWS_MULTIPLE = 256 << 20, 256


def gate(node: MulMat, device: Gpu) -> Refusal | None:
    return operands.need_operands(node)


def _multiplied_type(node: MulMat, weight: Operand, device: Gpu) -> DType:
    if isinstance(weight, Tensor):
        return weight.dtype if weight.dtype != BF16 or device.target.has_bf16 else F32
    return BF16 if device.target.has_bf16 and node.x.dtype != F16 else F16


def _suits_blas(matrix: Tensor, *dtypes: DType) -> bool:
    return matrix.dtype in dtypes and (matrix.shape[0] == 1 or matrix.step(0) >= matrix.shape[1])


def _products(device: Gpu, sums: Tensor, weight: Operand, x: Tensor) -> Iterator[Step]:
    if isinstance(weight, Tensor) and _suits_blas(weight, x.dtype):
        yield gemm(sums, weight, x)
        return
    count, k = weight.shape
    panels = ceil_div(count * k * x.itemsize, PANEL_BYTES)
    panel_rows = round_up(ceil_div(count, panels), PANEL_ROWS_MULTIPLE)
    for first in range(0, count, panel_rows):
        panel = scratch(min(panel_rows, count - first), k, x.dtype)
        yield decode_rows(device, panel, weight, first=first)
        yield gemm(sums[:, first : first + panel_rows], panel, x)


def plan(node: MulMat, device: Gpu) -> list[Step]:
    tokens, k = node.x.shape
    steps: list[Step] = []
    activations: dict[DType, tuple[Tensor, Tensor | None]] = {}  # with the scales of their tokens
    if not node.norm and not node.gate and _suits_blas(node.x, node.x.dtype):
        activations[node.x.dtype] = node.x, None
    for weight, out in zip(node.weights, node.outs, strict=True):
        dtype = _multiplied_type(node, weight, device)
        if dtype not in activations:
            step, scales = activate(node, device, x := scratch(tokens, k, dtype))
            steps.append(step)
            activations[dtype] = x, scales
        x, scales = activations[dtype]
        direct = not scales and not node.residual and _suits_blas(out, F32, dtype)
        sums = out if direct else scratch(tokens, out.shape[1], F32)
        steps += _products(device, sums, weight, x)
        if not direct:
            steps.append(finish(out, sums, scales, node.residual))
    return steps


KERNEL = Kernel("blas", MulMat, gate, plan)
