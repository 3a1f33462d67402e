"""mix_experts: the weighted sum of what a token's experts gave, and of the expert that all tokens share."""

from dataclasses import dataclass

import numpy as np

from bitlane.ops.functions import sigmoid
from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Tensor


@dataclass(eq=False)
class MixExperts(Node):
    NAME = "mix_experts"

    out: Tensor  # (tokens, width)
    routed: Tensor  # (tokens, used, width)
    shares: Tensor  # (tokens, used)
    shared: Tensor  # (tokens, width)
    shared_gate: Tensor  # (tokens, 1); its sigmoid is the shared expert's share
    residual: Tensor | None = None  # added; the fusion pass fills it in

    def define(self, host: Host) -> None:
        mixed = np.einsum("tu,tuw->tw", host(self.shares), host(self.routed))
        mixed += sigmoid(host(self.shared_gate)) * host(self.shared)
        host(self.out)[...] = mixed + (host(self.residual) if self.residual else 0)


def mix_experts(routed: Tensor, shares: Tensor, shared: Tensor, shared_gate: Tensor) -> Tensor:
    out = Tensor.empty(shared.shape)
    emit(MixExperts(out, routed, shares, shared, shared_gate))
    return out
