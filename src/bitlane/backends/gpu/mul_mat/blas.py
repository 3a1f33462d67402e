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
MODEL_TOKENS = 256  # of every call in a model, so that the library's choice of algorithm cannot depend on the batch


def gate(node: MulMat, device: Gpu) -> Refusal | None:
    return operands.need_operands(node)


def _multiplied_type(node: MulMat, weight: Operand, device: Gpu) -> DType:
    if isinstance(weight, Tensor):
        return weight.dtype if weight.dtype != BF16 or device.target.has_bf16 else F32
    return BF16 if device.target.has_bf16 and node.x.dtype != F16 else F16


def _suits_blas(matrix: Tensor, *dtypes: DType) -> bool:
    return matrix.dtype in dtypes and (matrix.shape[0] == 1 or matrix.step(0) >= matrix.shape[1])


def _panels(device: Gpu, weight: Operand, dtype: DType) -> Iterator[tuple[list[Step], Tensor, slice]]:
    """The steps that make each, the panel, and its rows."""
    if isinstance(weight, Tensor) and _suits_blas(weight, dtype):
        yield [], weight, slice(None)
        return
    count, k = weight.shape
    panels = ceil_div(count * k * dtype.itemsize, PANEL_BYTES)
    panel_rows = round_up(ceil_div(count, panels), PANEL_ROWS_MULTIPLE)
    for first in range(0, count, panel_rows):
        panel = scratch(min(panel_rows, count - first), k, dtype)
        yield [decode_rows(device, panel, weight, first=first)], panel, slice(first, first + panel_rows)


def plan(node: MulMat, device: Gpu) -> list[Step]:
    tokens, k = node.x.shape
    at_once = MODEL_TOKENS if node.family else tokens
    padded = round_up(tokens, at_once)
    steps: list[Step] = []
    activations: dict[DType, tuple[Tensor, Tensor | None]] = {}  # with the scales of their tokens
    if not (node.family or node.norm or node.gate) and _suits_blas(node.x, node.x.dtype):
        activations[node.x.dtype] = node.x, None
    for weight, out in zip(node.weights, node.outs, strict=True):
        dtype = _multiplied_type(node, weight, device)
        if dtype not in activations:
            step, scales = activate(node, device, (x := scratch(padded, k, dtype))[:tokens])
            steps.append(step)
            activations[dtype] = x, scales
        x, scales = activations[dtype]
        direct = not (node.family or scales or node.residual) and _suits_blas(out, F32, dtype)
        sums = out if direct else scratch(padded, out.shape[1], F32)
        for making, panel, rows in _panels(device, weight, dtype):
            batches = (slice(first, first + at_once) for first in range(0, padded, at_once))
            steps += [*making, *(gemm(sums[batch, rows], panel, x[batch]) for batch in batches)]
        if not direct:
            steps.append(finish(out, sums, scales, node.residual))
    return steps


KERNEL = Kernel("blas", MulMat, gate, plan)
