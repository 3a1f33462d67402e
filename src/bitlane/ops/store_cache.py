"""store_cache: append keys or values to a cache."""

from dataclasses import dataclass

from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Array, Tensor


def append(cache: Array, x: Array, position: int) -> None:
    cache[:, position : position + len(x)] = x.swapaxes(0, 1)


@dataclass(eq=False)
class StoreCache(Node):
    NAME = "store_cache"
    UPDATES = ("cache",)

    cache: Tensor  # float16 (heads, capacity, head size)
    x: Tensor  # (tokens, heads, head size)
    position: Tensor  # int32 (1,), of the first token

    def define(self, host: Host) -> None:
        append(host(self.cache), host(self.x), host(self.position)[0])

    def bytes_moved(self) -> int:
        return self.x.nbytes + self.x.size * self.cache.itemsize


def store_cache(cache: Tensor, x: Tensor, position: Tensor) -> None:
    emit(StoreCache(cache, x, position))
