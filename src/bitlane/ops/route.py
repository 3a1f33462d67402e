"""route: choose each token's experts."""

from dataclasses import dataclass

import numpy as np

from bitlane.ops.functions import sigmoid, softmax
from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import I32, Tensor

LEAST_TOTAL = 1e-20  # is added to a sum of sigmoids before it divides


@dataclass(eq=False)
class Route(Node):
    """The best scores win. Their shares are their softmax, or with `sigmoids` the scores themselves."""

    NAME = "route"
    WRITES = ("ids", "shares")

    ids: Tensor  # int32 (tokens, used), best first; a tie goes to the lower id
    shares: Tensor  # (tokens, used)
    logits: Tensor  # (tokens, experts)
    sigmoids: bool = False  # the scores are those of the logits, not the logits
    normalized: bool = True  # the sigmoids that won are divided by their sum
    scale: float = 1.0  # multiplies the shares
    choice_bias: Tensor | None = None  # (experts,), added to the scores only to choose among them
    logit_bias: Tensor | None = None  # (experts,); the fusion pass fills it in

    @property
    def is_plain(self) -> bool:
        return not (self.sigmoids or self.choice_bias or self.logit_bias) and self.scale == 1

    def define(self, host: Host) -> None:
        logits = host(self.logits) + (host(self.logit_bias) if self.logit_bias else 0)
        scores = sigmoid(logits) if self.sigmoids else logits
        preferences = scores + (host(self.choice_bias) if self.choice_bias else 0)
        host(self.ids)[...] = best = np.argsort(-preferences, kind="stable")[:, : self.ids.shape[1]]
        shares = np.take_along_axis(scores, best, axis=1)
        if not self.sigmoids:
            shares = softmax(shares)
        elif self.normalized:
            shares /= shares.sum(-1, keepdims=True) + LEAST_TOTAL
        host(self.shares)[...] = shares * self.scale


def route(
    logits: Tensor,
    used: int,
    *,
    sigmoids: bool = False,
    normalized: bool = True,
    scale: float = 1.0,
    choice_bias: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    ids, shares = Tensor.empty((logits.shape[0], used), I32), Tensor.empty((logits.shape[0], used))
    emit(Route(ids, shares, logits, sigmoids, normalized, scale, choice_bias))
    return ids, shares
