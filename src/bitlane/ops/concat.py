"""concat: join tensors along an axis."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bitlane.errors import BitlaneError
from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Shape, Tensor


@dataclass(eq=False)
class Concat(Node):
    NAME = "concat"

    out: Tensor
    parts: tuple[Tensor, ...]
    axis: int  # not negative

    def define(self, host: Host) -> None:
        host(self.out)[...] = np.concatenate([host(part) for part in self.parts], self.axis)


def joined_shape(shapes: Sequence[Shape], axis: int) -> Shape:
    if not shapes:
        raise BitlaneError("concat needs at least one array")
    first = shapes[0]
    if not -len(first) <= axis < len(first):
        raise BitlaneError(f"axis {axis} is out of range for arrays of {len(first)} dimensions")
    axis %= len(first)
    before, after = first[:axis], first[axis + 1 :]
    for shape in shapes:
        if (len(shape), shape[:axis], shape[axis + 1 :]) != (len(first), before, after):
            raise BitlaneError(f"cannot concat {first} and {shape} on axis {axis}: the other axes must be equal")
    return (*before, sum(shape[axis] for shape in shapes), *after)


def concat(parts: Sequence[Tensor], axis: int, out: Tensor | None = None) -> Tensor:
    shape = joined_shape([part.shape for part in parts], axis)
    out = out or Tensor.empty(shape, parts[0].dtype)
    if out.shape != shape:
        raise BitlaneError(f"concat gives shape {shape}, but out has shape {out.shape}")
    for part in parts:
        if part.dtype != out.dtype:
            raise BitlaneError(f"concat needs one dtype, not {out.dtype} and {part.dtype}; convert with copy")
    emit(Concat(out, tuple(parts), axis % len(shape)))
    return out
