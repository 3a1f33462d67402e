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
    weight: Tensor  # (width,)
    eps: float

    def define(self, host: Host) -> None:
        host(self.out)[...] = rms_normalized(host(self.x), host(self.weight), self.eps)


def rms_norm(x: Tensor, weight: Tensor, eps: float) -> Tensor:
    out = Tensor.empty(x.shape)
    emit(RmsNorm(out, x, weight, eps))
    return out
