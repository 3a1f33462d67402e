"""mul_mat: x @ weight.T, and its indexed form for mixtures of experts.

A model emits them plain. The fusion pass fills in the optional fields, and gives one node several weights.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np

from bitlane.errors import BitlaneError
from bitlane.ops.copy import reshape
from bitlane.ops.curve import Curve
from bitlane.ops.family import Family
from bitlane.ops.functions import rms_normalized
from bitlane.ops.node import Host, Node, Operand, emit
from bitlane.tensor import FLOATS, I32, Array, Tensor

ROWS_DECODED_AT_ONCE = 4096


@dataclass(eq=False, kw_only=True)
class Projection(Node):
    """Each weight multiplies the same activation: rms_norm(x) * curve(gate), where those are given."""

    WRITES = ("outs",)

    outs: tuple[Tensor, ...]  # one for each weight
    weights: tuple[Operand, ...]  # all packed or all dense; types and row counts may differ
    x: Tensor
    norm: Tensor | None = None  # (k,), or (d,) to normalize each run of d values by itself
    eps: float = 0.0
    gate: Tensor | None = None  # the shape of x
    curve: Curve = Curve.SILU
    family: Family | None = None  # the engine sets it; an eager call has none

    def activation(self, host: Host) -> Array:
        x = host.floats(self.x)
        if self.norm:
            x = rms_normalized(x, host(self.norm), self.eps)
        return x * self.curve.of(host(self.gate)) if self.gate else x


def _product(host: Host, x: Array, weight: Operand, *expert: Any) -> Array:
    panels = [slice(row, row + ROWS_DECODED_AT_ONCE) for row in range(0, weight.shape[-2], ROWS_DECODED_AT_ONCE)]
    return np.concatenate([x @ host.floats(weight, (*expert, panel)).T for panel in panels], -1)


@dataclass(eq=False, kw_only=True)
class MulMat(Projection):
    """x is (tokens, k), a weight (rows, k) and its out (tokens, rows)."""

    NAME = "mul_mat"

    residual: Tensor | None = None  # added to the only out, whose shape it has

    def define(self, host: Host) -> None:
        x = self.activation(host)
        for out, weight in zip(self.outs, self.weights, strict=True):
            host(out)[...] = _product(host, x, weight) + (host(self.residual) if self.residual else 0)


@dataclass(eq=False, kw_only=True)
class MulMatIndexed(Projection):
    """A weight is (experts, rows, k) and its out (tokens, used, rows).

    x is (tokens, used, k), or (tokens, 1, k) when a token's experts share it. An id out of range gives NaN.
    """

    NAME = "mul_mat_indexed"

    ids: Tensor  # int32 (tokens, used)

    def define(self, host: Host) -> None:
        ids = host(self.ids)
        x = np.broadcast_to(self.activation(host), (*ids.shape, self.x.shape[-1]))
        for out, weight in zip(self.outs, self.weights, strict=True):
            host(out)[...] = np.nan
            for expert in np.intersect1d(ids, range(weight.shape[0])):
                host(out)[ids == expert] = _product(host, x[ids == expert], weight, expert)

    def bytes_moved(self) -> int:
        unused = max(0, 1 - self.ids.size / self.weights[0].shape[0])
        return super().bytes_moved() - int(unused * sum(weight.nbytes for weight in self.weights))


def _check(weight: Operand, x: Tensor, weight_axes: str) -> None:
    if weight.ndim != len(weight_axes.split()):
        raise BitlaneError(
            f"the weights have shape {weight.shape}, not ({weight_axes}); a stack of matrices goes with experts="
        )
    if x.shape[-1:] != weight.shape[-1:]:
        raise BitlaneError(f"cannot multiply x {x.shape} by weights {weight.shape}: their last axes must be equal")
    for operand in (x, weight):
        if isinstance(operand, Tensor) and operand.dtype not in FLOATS:
            raise BitlaneError(f"mul_mat takes float32, float16 or bfloat16, not {operand.dtype}; convert it first")


def mul_mat(weight: Operand, x: Tensor, out: Tensor | None = None) -> Tensor:
    """x is (..., k); the result is (..., rows), in x's type. `out` must be dense."""
    _check(weight, x, "rows, k")
    rows, k = weight.shape
    out = out or Tensor.empty((*x.shape[:-1], rows), x.dtype)
    if out.size:
        emit(MulMat(outs=(out.reshape(-1, rows),), weights=(weight,), x=reshape(x, out.size // rows, k)))
    return out


def mul_mat_indexed(weight: Operand, x: Tensor, ids: Tensor, out: Tensor | None = None) -> Tensor:
    """ids is (..., used), and x (..., k) or (..., used, k); the result is (..., used, rows)."""
    _check(weight, x, "experts, rows, k")
    if ids.dtype != I32 or ids.ndim == 0:
        raise BitlaneError(f"experts must be an int32 array (..., used), not {ids}")
    if x.shape[:-1] not in (ids.shape[:-1], ids.shape, (*ids.shape[:-1], 1)):
        raise BitlaneError(f"x {x.shape} does not suit experts {ids.shape}: it must be (..., k) or (..., used, k)")
    _, rows, k = weight.shape
    out = out or Tensor.empty((*ids.shape, rows), x.dtype)
    if out.size:
        ids = reshape(ids, -1, ids.shape[-1])
        x = reshape(x, ids.shape[0], -1, k)
        emit(MulMatIndexed(outs=(out.reshape(*ids.shape, rows),), weights=(weight,), x=x, ids=ids))
    return out
