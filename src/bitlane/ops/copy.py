"""copy: the same elements in the same order, in another layout, shape or type."""

from dataclasses import dataclass

from bitlane.errors import BitlaneError
from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import FLOATS, I32, Tensor

CONVERTIBLE = (*FLOATS, I32)


@dataclass(eq=False)
class Copy(Node):
    NAME = "copy"

    out: Tensor
    source: Tensor

    def define(self, host: Host) -> None:
        host(self.out)[...] = host(self.source).reshape(self.out.shape)


def copy(source: Tensor, out: Tensor) -> Tensor:
    if source.size != out.size:
        raise BitlaneError(f"cannot copy {source.shape} into {out.shape}: the element counts must be equal")
    if source.dtype != out.dtype and not (source.dtype in CONVERTIBLE and out.dtype in CONVERTIBLE):
        raise BitlaneError(
            f"cannot copy {source.dtype} into {out.dtype}: copy converts only among {', '.join(map(str, CONVERTIBLE))}"
        )
    emit(Copy(out, source))
    return out


def reshape(x: Tensor, *shape: int) -> Tensor:
    """A view where the strides allow one, else a copy."""
    return x.try_reshape(*shape) or copy(x, Tensor.empty(x.shape, x.dtype)).reshape(*shape)
