"""dequantize: decode packed weights whole."""

from dataclasses import dataclass

from bitlane.ops.node import Host, Node, emit
from bitlane.quants import Packed
from bitlane.tensor import Tensor


@dataclass(eq=False)
class Dequantize(Node):
    NAME = "dequantize"

    out: Tensor  # of any float type; in float32 it is exact
    weight: Packed

    def define(self, host: Host) -> None:
        host(self.out)[...] = host.floats(self.weight)


def dequantize(weight: Packed, out: Tensor | None = None) -> Tensor:
    out = out or Tensor.empty(weight.shape)
    emit(Dequantize(out, weight))
    return out
