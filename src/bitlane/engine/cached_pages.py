"""A pool of pages, and those of them that later prompts may start from."""

from collections import OrderedDict
from collections.abc import Iterable
from typing import NamedTuple

from bitlane.engine.pool import Pool


class Key(NamedTuple):
    digest: bytes  # of all the tokens up to the page's end
    only_prefilled: bool


class CachedPages:
    """It holds what it lists. When the pool runs out it gives up the least recently used, of the longer of two queues.

    So the few pages that are *favoured* outlast any number of others.
    """

    def __init__(self, count: int) -> None:
        self.pool = Pool(range(count))
        self.page_at: dict[Key, int] = {}
        self._key_of: dict[int, Key] = {}
        # Pages that nothing else holds.
        self._idle: OrderedDict[int, None] = OrderedDict()
        self._favoured: OrderedDict[int, None] = OrderedDict()

    def spare(self, besides: Iterable[int] = ()) -> int:
        """How many can be taken, once those are held."""
        idle = len(self._idle) + len(self._favoured)
        return self.pool.free + idle - sum(page in self._idle or page in self._favoured for page in besides)

    def take(self) -> int:
        if not self.pool.free:
            self._forget(next(iter(self._favoured if len(self._favoured) > len(self._idle) else self._idle)))
        return self.pool.take()

    def extend(self, pages: list[int], count: int) -> bool:
        """Returns whether there were enough to make the list so long."""
        while len(pages) < count and self.spare():
            pages.append(self.take())
        return len(pages) >= count

    def hold(self, page: int) -> int:
        self._leave_queues(page)
        return self.pool.hold(page)

    def release(self, page: int, *, favoured: bool = False) -> None:
        self.pool.drop(page)
        if page in self._key_of and self.pool.holders(page) == 1:
            (self._favoured if favoured else self._idle)[page] = None

    def keep(self, key: Key, page: int) -> None:
        """It replaces an older copy, so that a sequence's pages age together."""
        if key in self.page_at:
            self._forget(self.page_at[key])
        self.page_at[key], self._key_of[page] = self.pool.hold(page), key

    def _forget(self, page: int) -> None:
        del self.page_at[self._key_of.pop(page)]
        self._leave_queues(page)
        self.pool.drop(page)

    def _leave_queues(self, page: int) -> None:
        self._idle.pop(page, None)
        self._favoured.pop(page, None)
