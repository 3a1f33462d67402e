"""route: choose each token's experts."""

from dataclasses import dataclass

import numpy as np

from bitlane.ops.functions import softmax
from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import I32, Tensor


@dataclass(eq=False)
class Route(Node):
    NAME = "route"
    WRITES = ("ids", "shares")

    ids: Tensor  # int32 (tokens, used), best first; a tie goes to the lower id
    shares: Tensor  # (tokens, used), which sum to one
    logits: Tensor  # (tokens, experts)

    def define(self, host: Host) -> None:
        logits = host(self.logits)
        host(self.ids)[...] = best = np.argsort(-logits, kind="stable")[:, : self.ids.shape[1]]
        host(self.shares)[...] = softmax(np.take_along_axis(logits, best, axis=1))


def route(logits: Tensor, used: int) -> tuple[Tensor, Tensor]:
    ids, shares = Tensor.empty((logits.shape[0], used), I32), Tensor.empty((logits.shape[0], used))
    emit(Route(ids, shares, logits))
    return ids, shares
