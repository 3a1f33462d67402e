"""The custom ops, `torch.ops.bitlane`. Packed weights reach them as their bytes, their GGUF type and their shape."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch.library import custom_op

from bitlane import eager, ops
from bitlane.eager.call import WeightKind, call
from bitlane.eager.functions import trace_mul_mat
from bitlane.errors import BitlaneError
from bitlane.ops.concat import joined_shape
from bitlane.quants import Packed
from bitlane.tensor import I32, Tensor
from bitlane.torch.memory import argument, check_dtype, require_memory


def _checked_argument(w: torch.Tensor, type: str, shape: Sequence[int]) -> tuple[int, WeightKind]:
    """Anyone may call an op, and with any tensor."""
    if not w.is_contiguous():
        raise BitlaneError("packed weights must be contiguous; give a layer's own")
    require_memory(w)
    return argument(w, type, tuple(shape))


@custom_op("bitlane::mul_mat", mutates_args=())
def mul_mat(w: torch.Tensor, x: torch.Tensor, type: str = "", shape: Sequence[int] | None = None) -> torch.Tensor:
    """x @ w.T. Without a type and a shape, w is a float matrix."""
    if shape is None:
        return eager.mul_mat(w.detach(), x.detach())
    return call(trace_mul_mat, None, (x.detach(),), None, _checked_argument(w, type, shape))


@mul_mat.register_fake
def _(w: torch.Tensor, x: torch.Tensor, type: str = "", shape: Sequence[int] | None = None) -> torch.Tensor:
    if x.shape[-1:] != tuple(shape or w.shape)[1:]:
        raise BitlaneError(f"cannot multiply x {x.shape} by weights {shape or w.shape}: their last axes must be equal")
    if w.device != x.device:
        raise BitlaneError(f"the weights are on {w.device} and x on {x.device}; load the weights, or move either")
    return x.new_empty((*x.shape[:-1], (shape or w.shape)[0]))


def _keep_operands(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    w, x, ctx.type, ctx.shape = inputs
    ctx.save_for_backward(w, x if w.requires_grad else None)


def _mul_mat_gradients(ctx: Any, grad: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
    """Blocks run along k, and the gradient sums over rows, so this one matrix is decoded for the time being."""
    w, x = ctx.saved_tensors
    dense = w.to(grad.dtype) if ctx.shape is None else dequantize(w, ctx.type, ctx.shape, grad.dtype)
    grad_w = None if x is None else torch.einsum("...r,...k->rk", grad, x)
    return grad_w, grad @ dense, None, None


mul_mat.register_autograd(_mul_mat_gradients, setup_context=_keep_operands)


@custom_op("bitlane::concat", mutates_args=())
def concat(tensors: Sequence[torch.Tensor], axis: int = 0) -> torch.Tensor:
    return eager.concat([tensor.detach() for tensor in tensors], axis=axis)


@concat.register_fake
def _(tensors: Sequence[torch.Tensor], axis: int = 0) -> torch.Tensor:
    return tensors[0].new_empty(joined_shape([tuple(tensor.shape) for tensor in tensors], axis))


def _keep_sizes(ctx: Any, inputs: tuple[Any, ...], output: torch.Tensor) -> None:
    tensors, ctx.axis = inputs
    ctx.sizes = [tensor.shape[ctx.axis] for tensor in tensors]


concat.register_autograd(lambda ctx, grad: (list(grad.split(ctx.sizes, ctx.axis)), None), setup_context=_keep_sizes)


@custom_op("bitlane::dequantize", mutates_args=())
def dequantize(w: torch.Tensor, type: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    check_dtype(dtype)
    out = w.new_empty(shape, dtype=dtype)
    return call(_trace_dequantize, None, (w,), out, _checked_argument(w, type, shape))


@dequantize.register_fake
def _(w: torch.Tensor, type: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return w.new_empty(shape, dtype=dtype)


def _trace_dequantize(_: None, out: Tensor, stored: Tensor, weight: ops.Operand) -> Tensor:
    return ops.dequantize(weight, out) if isinstance(weight, Packed) else ops.copy(weight, out)


def look_up(w: torch.Tensor, ids: torch.Tensor, type: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    """Ids are checked only on the CPU: reading them from a GPU would make it wait. There a bad id gives NaN."""
    rows, k = shape
    if ids.dtype not in (torch.int32, torch.int64):
        raise BitlaneError(f"the ids are {ids.dtype}; give int32 or int64")
    check_dtype(dtype)
    require_memory(ids)
    if ids.is_cpu and (bad := ids[(ids < 0) | (ids >= rows)]).numel():
        raise BitlaneError(f"there is no row {int(bad[0])}; give ids from 0 to {rows - 1}")
    out = w.new_empty((*ids.shape, k), dtype=dtype)
    return call(_trace_get_rows, None, (ids.reshape(-1),), out, _checked_argument(w, type, shape))


get_rows = custom_op("bitlane::get_rows", look_up, mutates_args=())


@get_rows.register_fake
def _(w: torch.Tensor, ids: torch.Tensor, type: str, shape: Sequence[int], dtype: torch.dtype) -> torch.Tensor:
    return w.new_empty((*ids.shape, shape[1]), dtype=dtype)


def _trace_get_rows(_: None, out: Tensor, ids: Tensor, table: ops.Operand) -> Tensor:
    if ids.size:  # a 64-bit id lies in its first, low word
        ops.get_rows(table, replace(ids, dtype=I32), out.reshape(ids.size, -1))
    return out


def require_tensor(x: object) -> None:
    """PyTorch would refuse these in its own words, before an op of ours could."""
    if not isinstance(x, torch.Tensor):
        raise BitlaneError(f"expected a PyTorch tensor, not {type(x).__name__}; convert it with torch.as_tensor")
    if isinstance(x, (torch.masked.MaskedTensor, torch.nn.parameter.UninitializedTensorMixin)) or x.is_nested:
        raise BitlaneError(f"a {type(x).__name__} has no plain memory to read; give an ordinary, dense tensor")


def is_observed(x: torch.Tensor) -> bool:
    """Whether autograd, a compiler or a tracer has to see what is done to x.

    If none does, the op is bypassed: its dispatch alone takes longer than a small product.
    """
    if type(x) is not torch.Tensor:
        require_tensor(x)
        return True
    return (
        torch.compiler.is_compiling()
        or (x.requires_grad and torch.is_grad_enabled())
        or torch._C._len_torch_dispatch_stack() > 0
        or torch._C._is_tracing()
    )
