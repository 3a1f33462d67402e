"""layer_norm: bring each row to mean zero and variance one, then apply a weight and a bias."""

from dataclasses import dataclass

from bitlane.ops.functions import rms_normalized
from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Tensor


@dataclass(eq=False)
class LayerNorm(Node):
    NAME = "layer_norm"

    out: Tensor
    x: Tensor  # (tokens, width)
    weight: Tensor  # (width,)
    bias: Tensor
    eps: float

    def define(self, host: Host) -> None:
        centred = host(self.x) - host(self.x).mean(-1, keepdims=True)
        host(self.out)[...] = rms_normalized(centred, host(self.weight), self.eps) + host(self.bias)


def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    out = Tensor.empty(x.shape)
    emit(LayerNorm(out, x, weight, bias, eps))
    return out
