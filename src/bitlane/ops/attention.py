"""attention: causal, with grouped queries, over a cache that already holds this batch."""

from dataclasses import dataclass

import numpy as np

from bitlane.ops.functions import sigmoid, softmax
from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Tensor

# A cache's capacity is a multiple of this, and what lies past its last token is finite, so kernels read whole tiles.
CACHE_TILE = 256


@dataclass(eq=False)
class Attention(Node):
    NAME = "attention"

    out: Tensor
    q: Tensor  # (tokens, heads, head size); neighbouring heads share a key head
    keys: Tensor  # float16 (key heads, capacity, head size)
    values: Tensor
    position: Tensor  # int32 (1,), of the first token
    gate: Tensor | None  # the result is multiplied by its sigmoid

    @property
    def scale(self) -> float:
        return float(self.q.shape[-1] ** -0.5)

    def define(self, host: Host) -> None:
        tokens, heads, _ = self.q.shape
        positions = host(self.position)[0] + np.arange(tokens)
        length = positions[-1] + 1
        mask = np.where(np.arange(length) <= positions[:, None], np.float32(0), np.float32(-np.inf))
        for head in range(heads):
            seen = (head // (heads // self.keys.shape[0]), slice(length))
            scores = host(self.q)[:, head] @ host.floats(self.keys, seen).T * self.scale + mask
            host(self.out)[:, head] = softmax(scores) @ host.floats(self.values, seen)
        if self.gate:
            host(self.out)[...] *= sigmoid(host(self.gate))

    def bytes_moved(self) -> int:
        """Without the cached tokens before this batch, whose count is not known until the op runs."""
        return 2 * self.q.nbytes + 2 * self.keys[:, : self.q.shape[0]].nbytes


def attention(q: Tensor, keys: Tensor, values: Tensor, position: Tensor, gate: Tensor | None = None) -> Tensor:
    out = Tensor.empty(q.shape)
    emit(Attention(out, q, keys, values, position, gate))
    return out
