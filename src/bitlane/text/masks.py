"""The masks of a step's replies, computed side by side. One after another, 64 of them would outlast a GPU's step."""

import os
from functools import lru_cache

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import consume_token_par, fill_next_token_bitmask_par
from numpy.typing import NDArray

from bitlane.backends.host import default_threads

MOST_THREADS = 14
FEWEST_MASKS = 4  # that are worth waking the threads for


class Masks:
    """The engine advances all of a step's replies before it asks for a mask, so its first question answers all."""

    def __init__(self, words: int) -> None:
        self._words = words
        self._due: dict[LLMatcher, int] = {}  # with the token that each has yet to consume
        self._ready: dict[LLMatcher, NDArray[np.int32]] = {}

    def advance(self, matcher: LLMatcher, token_id: int) -> None:
        self._catch_up(matcher)
        self._ready.pop(matcher, None)
        self._due[matcher] = token_id

    def copy(self, matcher: LLMatcher) -> LLMatcher:
        self._catch_up(matcher)
        return matcher.deep_copy()

    def mask(self, matcher: LLMatcher) -> NDArray[np.int32]:
        if len(self._due) >= FEWEST_MASKS:
            due, self._due, threads = self._due, {}, _threads(os.getpid())
            masks = np.empty((len(due), self._words), np.int32)
            consume_token_par(threads, list(due.items()))
            fill_next_token_bitmask_par(threads, [(each, row) for row, each in enumerate(due)], masks)
            self._ready = dict(zip(due, masks, strict=True))
        self._catch_up(*self._due)
        if matcher in self._ready:
            return self._ready.pop(matcher)
        return np.frombuffer(matcher.compute_bitmask(), np.int32, self._words)

    def _catch_up(self, *matchers: LLMatcher) -> None:
        for matcher in filter(self._due.__contains__, matchers):
            matcher.consume_token(self._due.pop(matcher))


@lru_cache
def _threads(process: int) -> LLExecutor:
    """A forked child needs its own."""
    return LLExecutor(min(MOST_THREADS, default_threads()))
