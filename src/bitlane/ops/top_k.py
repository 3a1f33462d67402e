"""top_k: the best candidates for the next token, so that only they leave the device."""

from dataclasses import dataclass

import numpy as np

from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Tensor

MAX_CANDIDATES = 64


@dataclass(eq=False)
class TopK(Node):
    NAME = "top_k"
    WRITES = ("scores", "ids")

    scores: Tensor  # (k,) of logits - penalties, best first; k is at most MAX_CANDIDATES and the vocabulary
    ids: Tensor  # int32 (k,); a tie goes to the lower id, and a NaN beats every number so that it is noticed
    logits: Tensor  # (vocabulary,)
    penalties: Tensor  # (vocabulary,)

    def define(self, host: Host) -> None:
        scores = host(self.logits) - host(self.penalties)
        host(self.ids)[...] = best = np.lexsort((-scores, ~np.isnan(scores)))[: self.ids.size]
        host(self.scores)[...] = scores[best]


def top_k(logits: Tensor, penalties: Tensor, scores: Tensor, ids: Tensor) -> None:
    emit(TopK(scores, ids, logits, penalties))
