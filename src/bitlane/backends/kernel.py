"""The one dispatch mechanism: a kernel is a name, a gate and a plan."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from bitlane.backends.steps import Step
from bitlane.ops import Node
from bitlane.tensor import F32, DType, Tensor

NodeT = TypeVar("NodeT", bound=Node)
DeviceT = TypeVar("DeviceT")


@dataclass(frozen=True)
class Refusal:
    reason: str
    operand: Tensor | None = None  # set if a dense copy of this operand would be accepted
    dtype: DType | None = None  # the type that the copy must have, if not the operand's own


@dataclass(frozen=True)
class Kernel(Generic[NodeT, DeviceT]):
    name: str
    op: type[NodeT]
    gate: Callable[[NodeT, DeviceT], Refusal | None]
    plan: Callable[[NodeT, DeviceT], Sequence[Step]]  # its scratch is any Tensor.empty that the steps mention


def unless(condition: bool, reason: str) -> Refusal | None:
    """Gates chain their checks with `or`."""
    return None if condition else Refusal(reason)


def need_rows(*operands: Tensor | None, dtypes: Sequence[DType] = (F32,), alignment: int = 1) -> Refusal | None:
    """Each operand has one of `dtypes`, and dense rows that start at multiples of `alignment` bytes."""
    for operand in filter(None, operands):
        if operand.dtype not in dtypes:
            return Refusal(f"{operand} is not {' or '.join(map(str, dtypes))}", operand, dtypes[0])
        if not operand.has_dense_rows:
            return Refusal(f"the rows of {operand} are not dense", operand)
        if operand.row_alignment < (needed := max(alignment, operand.itemsize)):
            return Refusal(f"the rows of {operand} are not aligned to {needed} bytes", operand)
    return None


def need_dense(*operands: Tensor | None, dtypes: Sequence[DType] = (F32,), alignment: int = 1) -> Refusal | None:
    """As need_rows, with no gaps between the rows."""
    for operand in filter(None, operands):
        if not operand.is_dense:
            return Refusal(f"{operand} is not packed", operand)
    return need_rows(*operands, dtypes=dtypes, alignment=alignment)
