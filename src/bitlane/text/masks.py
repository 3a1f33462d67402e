"""The masks of a step's replies, computed side by side. One after another, 64 of them would outlast a GPU's step."""

import os
from functools import lru_cache

import numpy as np
from llguidance import LLExecutor, LLMatcher
from llguidance.numpy import fill_next_token_bitmask_par
from numpy.typing import NDArray

from bitlane.backends.host import default_threads

MOST_THREADS = 8
FEWEST_MASKS = 4  # that are worth waking the threads for


class Masks:
    """The engine advances all of a step's replies before it asks for a mask, so its first question answers all."""

    def __init__(self, words: int) -> None:
        self._words = words
        self._due: dict[LLMatcher, None] = {}
        self._ready: dict[LLMatcher, NDArray[np.int32]] = {}

    def advance(self, matcher: LLMatcher, token_id: int) -> None:
        matcher.consume_token(token_id)
        self._ready.pop(matcher, None)
        self._due[matcher] = None

    def mask(self, matcher: LLMatcher) -> NDArray[np.int32]:
        due, self._due = self._due, {}
        if len(due) >= FEWEST_MASKS:
            masks = np.empty((len(due), self._words), np.int32)
            fill_next_token_bitmask_par(_threads(os.getpid()), [(each, row) for row, each in enumerate(due)], masks)
            self._ready = dict(zip(due, masks, strict=True))
        if matcher in self._ready:
            return self._ready.pop(matcher)
        return np.frombuffer(matcher.compute_bitmask(), np.int32, self._words)


@lru_cache
def _threads(process: int) -> LLExecutor:
    """A forked child needs its own."""
    return LLExecutor(min(MOST_THREADS, default_threads()))
