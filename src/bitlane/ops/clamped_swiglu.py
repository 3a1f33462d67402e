"""clamped_swiglu: the activation of gpt-oss's experts."""

from dataclasses import dataclass

import numpy as np

from bitlane.ops.functions import sigmoid
from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Tensor


@dataclass(eq=False)
class ClampedSwiglu(Node):
    NAME = "clamped_swiglu"

    out: Tensor  # (rows, width), as gate and x are
    gate: Tensor
    x: Tensor
    limit: float
    steepness: float
    # The fusion pass fills in these three, or none.
    ids: Tensor | None = None  # int32 (rows,): the expert of each row
    gate_biases: Tensor | None = None  # (experts, width), added first
    x_biases: Tensor | None = None

    def define(self, host: Host) -> None:
        gate, x = host(self.gate), host(self.x)
        if self.ids and self.gate_biases and self.x_biases:
            gate, x = gate + host(self.gate_biases)[host(self.ids)], x + host(self.x_biases)[host(self.ids)]
        gate = np.minimum(gate, self.limit)
        host(self.out)[...] = gate * sigmoid(self.steepness * gate) * (np.clip(x, -self.limit, self.limit) + 1)

    def bytes_moved(self) -> int:
        return self.out.nbytes * (5 if self.ids else 3)


def clamped_swiglu(gate: Tensor, x: Tensor, *, limit: float, steepness: float) -> Tensor:
    out = Tensor.empty(x.shape)
    emit(ClampedSwiglu(out, gate, x, limit, steepness))
    return out
