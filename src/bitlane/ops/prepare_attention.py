"""prepare_attention: all that lies between the projections and attention. The fusion pass makes it."""

from dataclasses import dataclass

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
    position: Tensor
    adjacent: bool
    q_norm: Tensor | None = None  # both norms or neither
    k_norm: Tensor | None = None
    eps: float = 0.0

    def define(self, host: Host) -> None:
        position = host(self.position)[0]

        def prepared(x: Tensor, norm: Tensor | None) -> Array:
            normalized = rms_normalized(host(x), host(norm), self.eps) if norm else host(x)
            return rotated(normalized, host(self.frequencies), position, self.adjacent)

        host(self.out)[...] = prepared(self.q, self.q_norm)
        append(host(self.keys), prepared(self.k, self.k_norm), position)
        append(host(self.values), host(self.v), position)

    def bytes_moved(self) -> int:
        return 2 * self.q.nbytes + 2 * (self.k.nbytes + self.k.size * self.keys.itemsize)
