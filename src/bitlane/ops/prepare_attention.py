"""prepare_attention: all that lies between the projections and attention. The fusion pass makes it."""

from dataclasses import dataclass

from bitlane.ops.batch import Batch
from bitlane.ops.functions import rms_normalized
from bitlane.ops.node import Host, Node
from bitlane.ops.rope import Rope, Temperature, rotated
from bitlane.ops.store_cache import StoreCache, append
from bitlane.tensor import Array, Tensor


@dataclass(eq=False)
class PrepareAttention(Node):
    """Takes q into `out`, and k and v into the caches. See rope and store_cache.

    Each gets its bias and then its norm, where it has them, and q and k are rotated. A layer that reads another's cache
    has only q, and one without rope may have only k and v.
    """

    NAME = "prepare_attention"
    UPDATES = ("keys", "values")

    out: Tensor | None
    keys: Tensor | None
    values: Tensor | None
    q: Tensor | None
    k: Tensor | None
    v: Tensor | None
    frequencies: Tensor | None
    batch: Batch
    adjacent: bool = False
    magnitude: float = 1.0
    temperature: Temperature | None = None  # of q
    q_norm: Tensor | None = None
    k_norm: Tensor | None = None
    v_norm: Tensor | None = None
    eps: float = 0.0
    q_bias: Tensor | None = None  # (heads, head size)
    k_bias: Tensor | None = None
    v_bias: Tensor | None = None

    @property
    def sources(self) -> tuple[tuple[Tensor | None, Tensor | None, Tensor | None], ...]:
        """q, k and v, each with its bias and its norm."""
        return (
            (self.q, self.q_bias, self.q_norm),
            (self.k, self.k_bias, self.k_norm),
            (self.v, self.v_bias, self.v_norm),
        )

    def define(self, host: Host) -> None:
        def normalized(x: Array, bias: Tensor | None, norm: Tensor | None) -> Array:
            x = x + host(bias) if bias else x
            return rms_normalized(x, host(norm), self.eps) if norm else x

        def turned(x: Array, position: int, temperature: Temperature | None = None) -> Array:
            if not self.frequencies:
                return x
            return rotated(x, host(self.frequencies), position, self.adjacent, self.magnitude, temperature)

        for rows, span in self.batch.decode(host(self.batch.words)):
            if self.out and self.q:
                q = normalized(host(self.q)[rows], self.q_bias, self.q_norm)
                host(self.out)[rows] = turned(q, span.position, self.temperature)
            if self.keys and self.k:
                k = normalized(host(self.k)[rows], self.k_bias, self.k_norm)
                append(host(self.keys), turned(k, span.position), span)
            if self.values and self.v:
                append(host(self.values), normalized(host(self.v)[rows], self.v_bias, self.v_norm), span)

    def bytes_moved(self) -> int:
        stored = ((self.k, self.keys), (self.v, self.values))
        return 2 * (self.q.nbytes if self.q else 0) + sum(
            x.nbytes + x.size * to.itemsize for x, to in stored if x and to
        )


Preparation = PrepareAttention | Rope | StoreCache


def in_general(node: Preparation) -> PrepareAttention:
    """rope is the case with only q, and store_cache the one with only v."""
    if isinstance(node, Rope):
        rotation = node.frequencies, node.batch, node.adjacent, node.magnitude, node.temperature
        return PrepareAttention(node.out, None, None, node.x, None, None, *rotation)
    if isinstance(node, StoreCache):
        return PrepareAttention(None, None, node.cache, None, None, node.x, None, node.batch)
    return node
