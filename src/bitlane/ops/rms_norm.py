"""rms_norm: scale each row to a root mean square of one, then by a weight."""

from dataclasses import dataclass

from bitlane.ops.functions import rms_normalized
from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Tensor


@dataclass(eq=False)
class RmsNorm(Node):
    NAME = "rms_norm"

    out: Tensor
    x: Tensor  # (tokens, width) or (tokens, heads, width)
    weight: Tensor  # (width,), or (heads, width)
    eps: float
    # The fusion pass fills in these, for a norm that ends a branch.
    residual: Tensor | None = None  # added
    factor: Tensor | None = None  # one number, which multiplies that sum

    @property
    def is_plain(self) -> bool:
        return self.weight.ndim == 1 and not self.residual

    @staticmethod
    def as_heads(operand: Tensor) -> Tensor:
        return operand if operand.ndim == 3 else operand[:, None]

    def define(self, host: Host) -> None:
        result = rms_normalized(host(self.x), host(self.weight), self.eps)
        if self.residual:
            result = (result + host(self.residual)) * (host(self.factor) if self.factor else 1)
        host(self.out)[...] = result


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = Tensor.empty(x.shape)
    emit(RmsNorm(out, x, weight, eps))
    return out
