"""store_cache: put each row's keys or values into its sequence's pages."""

from dataclasses import dataclass

import numpy as np

from bitlane.ops import q8_cache
from bitlane.ops.batch import PAGE, Batch, Span
from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import U8, Array, Tensor


def append(cache: Array, x: Array, span: Span) -> None:
    """A value past float16 becomes NaN, which is noticed. An infinite key might only hide its token."""
    positions = np.arange(span.position, span.position + span.length)
    cells = np.take(span.pages, positions // PAGE), slice(None), positions % PAGE
    if cache.dtype == U8:
        codes, scales = q8_cache.planes(cache, x.shape[-1])
        codes[cells], scales[cells] = q8_cache.encoded(x)
    else:
        halves = x.astype(cache.dtype)
        cache[cells] = np.where(np.isinf(halves), np.nan, halves)


@dataclass(eq=False)
class StoreCache(Node):
    NAME = "store_cache"
    UPDATES = ("cache",)

    cache: Tensor  # float16 (pages, heads, PAGE, head size), or as in q8_cache
    x: Tensor  # (rows, heads, head size)
    batch: Batch

    def define(self, host: Host) -> None:
        for rows, span in self.batch.decode(host(self.batch.words)):
            append(host(self.cache), host(self.x)[rows], span)

    def bytes_moved(self) -> int:
        return self.x.nbytes + self.x.size * self.cache.itemsize


def store_cache(cache: Tensor, x: Tensor, batch: Batch) -> None:
    emit(StoreCache(cache, x, batch))
