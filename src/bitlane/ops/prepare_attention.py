"""prepare_attention: all that lies between the projections and attention. The fusion pass makes it."""

from dataclasses import dataclass

from bitlane.ops.batch import Batch
from bitlane.ops.functions import rms_normalized
from bitlane.ops.node import Host, Node
from bitlane.ops.rope import rotated
from bitlane.ops.store_cache import append
from bitlane.tensor import Array, Tensor


@dataclass(eq=False)
class PrepareAttention(Node):
    """Normalizes and rotates q into `out` and k into the cache, and stores v. See rope and store_cache."""

    NAME = "prepare_attention"
    UPDATES = ("keys", "values")

    out: Tensor
    keys: Tensor
    values: Tensor
    q: Tensor
    k: Tensor
    v: Tensor
    frequencies: Tensor
    batch: Batch
    adjacent: bool
    magnitude: float = 1.0
    q_norm: Tensor | None = None  # both norms or neither
    k_norm: Tensor | None = None
    eps: float = 0.0

    def define(self, host: Host) -> None:
        def prepared(x: Array, norm: Tensor | None, position: int) -> Array:
            normalized = rms_normalized(x, host(norm), self.eps) if norm else x
            return rotated(normalized, host(self.frequencies), position, self.adjacent, self.magnitude)

        for rows, span in self.batch.decode(host(self.batch.words)):
            host(self.out)[rows] = prepared(host(self.q)[rows], self.q_norm, span.position)
            append(host(self.keys), prepared(host(self.k)[rows], self.k_norm, span.position), span)
            append(host(self.values), host(self.v)[rows], span)

    def bytes_moved(self) -> int:
        return 2 * self.q.nbytes + 2 * (self.k.nbytes + self.k.size * self.keys.itemsize)
