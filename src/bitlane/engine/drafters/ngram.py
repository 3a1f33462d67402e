"""N-gram lookup: what followed the latest earlier copy of a sequence's last tokens will follow again."""

from itertools import cycle, islice

from bitlane.engine.drafters.base import Search

SIZES = (8, 3)  # a long copy is the better guide, and a short one finds its way back sooner after an edit


class Ngram(Search):
    NAME = "ngram"

    def propose(self, history: str, most: int) -> list[int]:
        for size in SIZES:
            if (start := history.rfind(history[-size:], 0, -1)) >= 0:
                # A copy that runs into the present is a loop.
                return list(map(ord, islice(cycle(history[start + size : start + size + most]), most)))
        return []
