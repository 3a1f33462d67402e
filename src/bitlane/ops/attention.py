"""attention: causal, with grouped queries, over a cache that already holds this batch."""

from dataclasses import dataclass

import numpy as np

from bitlane.ops import q8_cache
from bitlane.ops.batch import PAGE, Batch
from bitlane.ops.functions import sigmoid, softmax
from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Array, Tensor

NO_WINDOW = 2**30


@dataclass(eq=False)
class Attention(Node):
    """What a page holds past its sequence's last token never reaches a result, not even if it is NaN."""

    NAME = "attention"

    out: Tensor
    q: Tensor  # (rows, heads, head size); neighbouring heads share a key head
    keys: Tensor  # float16 (pages, key heads, PAGE, head size), or as in q8_cache
    values: Tensor
    batch: Batch
    gate: Tensor | None  # the result is multiplied by its sigmoid
    scale: float = 0.0  # of the scores; by default one over the root of the head size
    window: int = NO_WINDOW  # a token sees so many, itself included. Pages out of its page's reach are not read.
    sinks: Tensor | None = None  # (heads,): one more score for each head, which has no value

    def __post_init__(self) -> None:
        self.scale = float(self.scale or self.q.shape[-1] ** -0.5)

    @property
    def group(self) -> int:
        """The heads that share a key head."""
        return self.q.shape[1] // self.keys.shape[1]

    def define(self, host: Host) -> None:
        for rows, span in self.batch.decode(host(self.batch.words)):
            positions = np.arange(span.position, span.position + span.length)[:, None]
            seen = np.arange(max(0, span.position - self.window + 1), span.position + span.length)
            hidden = (seen > positions) | (seen <= positions - self.window)
            pages = np.take(span.pages, seen // PAGE)
            for head in range(self.q.shape[1]):
                cells = pages, head // self.group, seen % PAGE
                scores = host(self.q)[rows, head] @ self._read(host, self.keys, cells).T * self.scale
                sink = host(self.sinks)[head] if self.sinks else -np.inf
                weights = softmax(np.insert(np.where(hidden, -np.inf, scores), 0, sink, axis=1))[:, 1:]
                result = weights @ self._read(host, self.values, cells)
                host(self.out)[rows, head] = result * (sigmoid(host(self.gate)[rows, head]) if self.gate else 1)

    def _read(self, host: Host, cache: Tensor, cells: tuple[Array, int, Array]) -> Array:
        if not q8_cache.is_q8(cache):
            return host.floats(cache, cells)
        return q8_cache.decoded(*(plane[cells] for plane in q8_cache.planes(host(cache), self.q.shape[2])))

    def bytes_moved(self) -> int:
        """Without the cached tokens before this batch, whose count is not known until the op runs."""
        return 2 * self.q.nbytes + 2 * self.q.size // self.group * self.keys.itemsize


def attention(
    q: Tensor,
    keys: Tensor,
    values: Tensor,
    batch: Batch,
    gate: Tensor | None = None,
    *,
    scale: float = 0.0,
    window: int = NO_WINDOW,
    sinks: Tensor | None = None,
) -> Tensor:
    out = Tensor.empty(q.shape)
    emit(Attention(out, q, keys, values, batch, gate, scale, window, sinks))
    return out
