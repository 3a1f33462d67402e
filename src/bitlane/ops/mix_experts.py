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
    shared: Tensor | None = None  # (tokens, width)
    shared_gate: Tensor | None = None  # (tokens, 1); its sigmoid is the shared expert's share, which is else one
    # The fusion pass fills in the rest.
    residual: Tensor | None = None  # added
    ids: Tensor | None = None  # int32 (tokens, used), for the next two
    scales: Tensor | None = None  # (experts, 1): multiplies what an expert gave
    biases: Tensor | None = None  # (experts, width): is then added to that

    def define(self, host: Host) -> None:
        routed = host(self.routed)
        if self.ids and self.scales:
            routed = routed * host(self.scales)[host(self.ids)]
        if self.ids and self.biases:
            routed = routed + host(self.biases)[host(self.ids)]
        mixed = np.einsum("tu,tuw->tw", host(self.shares), routed)
        if self.shared:
            mixed += host(self.shared) * (sigmoid(host(self.shared_gate)) if self.shared_gate else 1)
        host(self.out)[...] = mixed + (host(self.residual) if self.residual else 0)


def mix_experts(
    routed: Tensor, shares: Tensor, shared: Tensor | None = None, shared_gate: Tensor | None = None
) -> Tensor:
    out = Tensor.empty((routed.shape[0], routed.shape[2]))
    emit(MixExperts(out, routed, shares, shared, shared_gate))
    return out
