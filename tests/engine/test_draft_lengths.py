"""The choice of a draft's length, on a pretended clock."""

import random

import pytest

from bitlane.engine.draft_lengths import DraftLengths


def speedup(chances, cost, steps=1500):
    """Over plain steps, for each of the chances in turn. Returns the last."""
    lengths, draws = DraftLengths(lambda _, length: 1 + 0.05 * length), random.Random(0)
    for chance in chances:
        tokens = seconds = 0
        for _ in range(steps):
            length, accepted = lengths.choose(1, 8), 0
            while accepted < length and draws.random() < chance:
                accepted += 1
            lengths.time(1, length, cost(length))
            if length:
                lengths.count(length, accepted)
            else:
                lengths.idle_steps += 1
            tokens, seconds = tokens + 1 + accepted, seconds + cost(length)
    return tokens / seconds


@pytest.mark.parametrize("each", [0.05, 0.3, 1])
@pytest.mark.parametrize("chances", [[0], [0.3], [0.7], [0.95], [0, 0.9], [0.9, 0]], ids=str)
def test_it_comes_near_the_best_fixed_length(chances, each):
    def cost(length):
        return 1 + each * length + 0.2 * bool(length)

    best = max(sum(chances[-1] ** n for n in range(length + 1)) / cost(length) for length in range(9))
    assert speedup(chances, cost) > (0.96 if best == 1 else 0.85) * best
