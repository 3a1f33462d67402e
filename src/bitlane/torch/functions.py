"""`bitlane.mul_mat` and `bitlane.concat`, where autograd and torch.compile can see them."""

from collections.abc import Sequence

import torch

from bitlane import eager
from bitlane.eager import QTensor
from bitlane.eager.functions import check_concat
from bitlane.torch import memory, ops


@torch.compiler.assume_constant_result
def _attach_tensor(w: QTensor) -> None:
    """The compiler runs this in place of tracing it, and then finds the tensor as it would any attribute."""
    if not hasattr(w, "_tensor"):
        vars(w)["_tensor"] = memory.borrow(w)


# As a method, because PyTorch 2.11 passes such a function no other object.
QTensor._attach_tensor = _attach_tensor  # type: ignore[attr-defined]


def mul_mat(w: QTensor | torch.Tensor, x: torch.Tensor) -> torch.Tensor:
    """x @ w.T, in x's type. `w` is a QTensor or a float tensor (rows, k), and x is (..., k)."""
    if not isinstance(w, QTensor):
        ops.require_tensor(w)
        ops.require_tensor(x)
        return ops.mul_mat(w, x)
    if not ops.is_observed(x):
        return eager.mul_mat(w, x)
    w._attach_tensor()  # type: ignore[attr-defined]
    return ops.mul_mat(w._tensor, x, w.type, w.shape)  # type: ignore[attr-defined]


def concat(tensors: Sequence[torch.Tensor], *, axis: int = 0) -> torch.Tensor:
    """Join tensors of one type, with any strides, along an axis."""
    check_concat(tensors, axis)
    observed = [ops.is_observed(tensor) for tensor in tensors]
    return ops.concat(tensors, int(axis)) if any(observed) else eager.concat(tensors, axis=axis)
