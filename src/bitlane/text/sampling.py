"""Choose the next token: top-k, then top-p, then min-p, then a draw at the temperature."""

import math
import random
from numbers import Integral, Real

import numpy as np
from numpy.typing import NDArray

from bitlane.errors import BitlaneError

# Colder than this is greedy in effect, and dividing by it could overflow.
GREEDY_TEMPERATURE = 1e-30


class Sampler:
    """Each choice takes one number from the generator, so both ways to choose give the same tokens."""

    def __init__(self, temperature: float, top_k: int, top_p: float, min_p: float, seed: int | None) -> None:
        self._temperature = _number("temperature", temperature)
        self._top_p = _number("top_p", top_p, most=1)
        min_p = _number("min_p", min_p, most=1)
        self._lowest_gap = math.log(min_p) if min_p else -math.inf
        top_k = _whole_number("top_k", top_k)
        self._random = random.Random(None if seed is None else _whole_number("seed", seed)).random
        # How many of the best tokens `choose` must be given; None means all.
        self.candidates_needed = 1 if self._temperature < GREEDY_TEMPERATURE else top_k or None

    def choose(self, logits: NDArray[np.float32], ids: NDArray[np.integer]) -> int:
        """Choose among the best candidates, sorted by falling logit, and by rising id among equals.

        The GPU waits for this, so it is written in as few NumPy calls as it can be.
        """
        best = logits[: self.candidates_needed].astype(np.float64)
        if not math.isfinite(best.dot(best)):
            raise _not_finite()
        return ids.item(self._draw(best - best.item(0)) if best.size > 1 else 0)

    def choose_from_all(self, logits: NDArray[np.float32]) -> int:
        """Choose given the logit of every token."""
        if not np.isfinite(logits).all():
            raise _not_finite()
        if self.candidates_needed == 1:
            return int(logits.argmax())
        gaps = np.subtract(logits, logits.max(), dtype=np.float64)
        # Only the tokens that can pass top-k, or else min-p, are worth sorting.
        if self.candidates_needed and self.candidates_needed < gaps.size:
            passing, unsorted_mass = (
                gaps >= np.partition(gaps, -self.candidates_needed)[-self.candidates_needed],
                0.0,
            )
        else:
            passing = gaps >= self._lowest_gap
            unsorted_mass = np.exp(gaps[~passing]).sum()
        ids = np.flatnonzero(passing)
        ids = ids[np.argsort(-gaps[ids], kind="stable")[: self.candidates_needed]]
        return ids.item(self._draw(gaps[ids], unsorted_mass))

    def _draw(self, gaps: NDArray[np.float64], unsorted_mass: float = 0.0) -> int:
        """An index into `gaps`, the candidates' logits less the best one. The filters see no temperature."""
        kept = int(np.count_nonzero(gaps >= self._lowest_gap))
        if self._top_p < 1:
            mass = np.add.accumulate(np.exp(gaps))
            kept = min(kept, int(mass.searchsorted(self._top_p * (mass.item(-1) + unsorted_mass))) + 1)
        mass = np.add.accumulate(np.exp(gaps[:kept] / self._temperature))
        return int(mass.searchsorted(self._random() * mass.item(-1)))


def _number(name: str, value: object, most: float = math.inf) -> float:
    if isinstance(value, Real) and not isinstance(value, bool) and math.isfinite(value) and 0 <= float(value) <= most:
        return float(value)
    wanted = "a finite number, 0 or more" if most == math.inf else f"a number from 0 to {most}"
    raise BitlaneError(f"{name} is {value!r}; give {wanted}")


def _whole_number(name: str, value: object) -> int:
    if isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 0:
        return int(value)
    raise BitlaneError(f"{name} is {value!r}; give a whole number, 0 or more")


def _not_finite() -> BitlaneError:
    return BitlaneError("the model's logits are NaN or infinite; its weights may be damaged, so download it again")
