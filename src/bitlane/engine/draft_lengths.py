"""How long a draft pays, by how many drafts have been right of late, and by how long steps have taken."""

from collections import defaultdict, deque
from collections.abc import Callable

MEMORY = 0.9  # what is left of a round's weight after each further one
MARGIN = 1.03  # by which drafting must promise to win
TIMINGS = 4  # of one shape of step. The least counts, as whatever disturbs a step only slows it.
FIRST_PAUSE, LONGEST_PAUSE = 16, 256  # where drafting does not pay, it is tried again after so many steps
TRIAL_LENGTH = 2


class DraftLengths:
    """Each draft is taken to be right with one chance, given that those before it are."""

    def __init__(self, guess_cost: Callable[[int, int], float]) -> None:
        """`guess_cost(sequences, length)` is in plain steps. It serves until such a round has been timed."""
        self._guess_cost = guess_cost
        self._seconds: dict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=TIMINGS))
        self._hits, self._misses = 1.4, 0.6
        self._correction = 1.0  # of what drafts are guessed to add to a step
        self._pause = FIRST_PAUSE
        self.idle_steps = 0  # since the last draft

    def choose(self, sequences: int, most: int, share: float = 1) -> int:
        """For a step in which a `share` of the sequences can draft."""
        if not (plain := self._timed(sequences, 0)):
            return 0
        best, best_rate = 0, MARGIN / plain
        chance, tokens, all_right = self._hits / (self._hits + self._misses), 1.0, share
        for length in range(1, most + 1):
            all_right *= chance
            tokens += all_right
            guess = plain * (1 + (self._guess_cost(sequences, length) - 1) * self._correction)
            rate = tokens / (self._timed(sequences, length) or guess)
            if rate > best_rate:
                best, best_rate = length, rate
        if best:
            self._pause = FIRST_PAUSE
        return best or min(most, TRIAL_LENGTH) * (self.idle_steps >= self._pause)

    def time(self, sequences: int, length: int, seconds: float) -> None:
        self._seconds[sequences, length].append(seconds)
        if length and (timed := self._timed(sequences, length)) and (plain := self._timed(sequences, 0)):
            self._correction = max(0, timed / plain - 1) / (self._guess_cost(sequences, length) - 1)

    def count(self, drafted: int, accepted: int) -> None:
        """Of one sequence in one round."""
        self._hits, self._misses = self._hits * MEMORY + accepted, self._misses * MEMORY + (accepted < drafted)
        if self.idle_steps >= self._pause:
            is_surprise = accepted == drafted and self._hits < 2 * self._misses  # then the next trial need not wait
            self._pause = 1 if is_surprise else min(max(2 * self._pause, FIRST_PAUSE), LONGEST_PAUSE)
        self.idle_steps = 0

    def _timed(self, sequences: int, length: int) -> float:
        """Zero until there are two timings, as the first may have built a program."""
        seconds = self._seconds.get((sequences, length), ())
        return min(seconds) if len(seconds) > 1 else 0
