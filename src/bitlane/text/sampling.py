"""The options that choose a reply's tokens, and what they ask of each draw."""

import math
import random
from collections.abc import Mapping, Sequence
from contextlib import suppress
from copy import copy
from dataclasses import dataclass
from numbers import Integral, Real
from typing import NamedTuple

import numpy as np

from bitlane.errors import BitlaneError
from bitlane.ops.sample import ADJUSTMENT, Draw, best_ids
from bitlane.tensor import Array
from bitlane.text.grammar import Constraint

# Draws are made in float32. Colder than this is greedy in effect, and larger than this could overflow.
GREEDY_TEMPERATURE, LARGEST = 1e-30, 1e30
MOST_ALTERNATIVES = 1000
WORD = 2**64 - 1


class Logprob(NamedTuple):
    """Of the model's own distribution, before any penalty, bias, filter or temperature."""

    token_id: int
    logprob: float
    top: dict[int, float]  # the likeliest ids, best first


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """The penalties count the tokens of the reply so far."""

    temperature: float = 0.8
    top_k: int = 40
    top_p: float = 0.95
    min_p: float = 0.05
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repeat_penalty: float = 1.0
    logit_bias: Mapping[int, float] | None = None
    seed: int | None = None
    logprobs: int | None = None  # how many alternatives
    suppressed: frozenset[int] = frozenset()  # the file forbids these, whatever their bias

    def __post_init__(self) -> None:
        _require_number("temperature", self.temperature, 0, LARGEST)
        _require_number("top_p", self.top_p, 0, 1)
        _require_number("min_p", self.min_p, 0, 1)
        _require_number("presence_penalty", self.presence_penalty, -LARGEST, LARGEST)
        _require_number("frequency_penalty", self.frequency_penalty, -LARGEST, LARGEST)
        _require_number("repeat_penalty", self.repeat_penalty, 1 / LARGEST, LARGEST)
        _require_whole_number("top_k", self.top_k)
        if self.seed is not None:
            _require_whole_number("seed", self.seed)
        require_alternatives("logprobs", self.logprobs)
        if not isinstance(self.logit_bias, Mapping | None):
            raise BitlaneError(f"logit_bias is {self.logit_bias!r:.40}; give a dict from token ids to numbers")
        for token, bias in (self.logit_bias or {}).items():
            _require_whole_number("a token id in logit_bias", token)
            if not (isinstance(bias, Real) and bias == -math.inf):
                _require_number(f"logit_bias[{token}]", bias, -LARGEST, LARGEST)

    @property
    def is_greedy(self) -> bool:
        return self.temperature < GREEDY_TEMPERATURE

    @property
    def is_determined(self) -> bool:
        return self.is_greedy or self.seed is not None


class Sampler:
    """One reply's draws. The random number for a token depends on the seed and its position alone."""

    def __init__(self, options: Sampling | None = None, constraint: Constraint | None = None) -> None:
        self._options = options = options or Sampling()
        self._constraint, self.logprobs = constraint, options.logprobs
        self._key = random.Random(None if options.seed is None else int(options.seed)).getrandbits(64)
        lowest_gap = math.log(options.min_p) if options.min_p else -math.inf
        filters = int(options.top_k), float(options.top_p), lowest_gap, float(options.temperature)
        self._filters = (1, 1.0, 0.0, 1.0) if options.is_greedy else filters
        self._penalizes = bool(options.presence_penalty or options.frequency_penalty or options.repeat_penalty != 1)
        self._biases = {int(token): float(bias) for token, bias in (options.logit_bias or {}).items()}
        self._biases |= dict.fromkeys(options.suppressed, -math.inf)
        self._adjustments = np.array([(token, 1, bias) for token, bias in self._biases.items()], ADJUSTMENT)
        self._places = {token: place for place, token in enumerate(self._biases)}  # among the adjustments
        self._counts: dict[int, int] = {}

    def draw(self, position: int) -> Draw:
        adjustments = self._adjustments[: len(self._places)] if self._places else None
        mask = self._constraint.mask() if self._constraint else None
        return Draw(*self._filters, _chance(self._key, position), adjustments, mask)

    @property
    def looks_back(self) -> bool:
        """Whether a draw depends on the tokens before it."""
        return self._penalizes or self._constraint is not None

    def draws(self, position: int, draft: Sequence[int], vocabulary: int) -> list[Draw]:
        """The next draw, and then those after each token of a draft, as far as it could be right."""
        draws = [self.draw(position)]
        if not self.looks_back:
            return draws + [self.draw(position + 1 + index) for index in range(len(draft))]
        ahead = copy(self)
        ahead._constraint, ahead._places, ahead._counts = map(copy, (self._constraint, self._places, self._counts))  # type: ignore[assignment]
        with suppress(BitlaneError):  # it will come again if the reply gets there
            for token in draft:
                if not 0 <= token < vocabulary or (
                    (mask := draws[-1].mask) is not None and ~mask[token // 32] >> token % 32 & 1
                ):
                    break
                ahead._adjustments = ahead._adjustments.copy()
                ahead.advance(token)
                draws.append(ahead.draw(position + len(draws)))
        return draws

    def advance(self, token: int) -> None:
        if self._constraint:
            self._constraint.advance(token)
        if not self._penalizes:
            return
        options, place = self._options, self._places.setdefault(token, len(self._places))
        if place == len(self._adjustments):
            self._adjustments = np.resize(self._adjustments, 2 * place + 1)
        self._counts[token] = count = self._counts.get(token, 0) + 1
        bias = self._biases.get(token, 0) - options.presence_penalty - count * options.frequency_penalty
        self._adjustments[place] = token, options.repeat_penalty, bias


def logprob_of(token: int, logits: Array, alternatives: int) -> Logprob:
    gaps = logits - logits.max()
    total = math.log(np.exp(gaps).sum(dtype=np.float64))
    best: list[int] = best_ids(gaps, int(alternatives)).tolist() if alternatives else []
    return Logprob(token, float(gaps[token]) - total, {id: float(gaps[id]) - total for id in best})


def _chance(key: int, position: int) -> float:
    """Output number `position` of SplitMix64 (Steele, Lea and Flood, 2014), with as many bits as a float32 holds."""
    bits = key + position * 0x9E3779B97F4A7C15 & WORD
    bits = (bits ^ bits >> 30) * 0xBF58476D1CE4E5B9 & WORD
    bits = (bits ^ bits >> 27) * 0x94D049BB133111EB & WORD
    return (bits >> 40) / 2**24


def require_alternatives(name: str, value: object) -> None:
    if value is not None and not (isinstance(value, Integral) and 0 <= int(value) <= MOST_ALTERNATIVES):
        raise BitlaneError(f"{name} is {value!r:.40}; give a count of alternatives from 0 to {MOST_ALTERNATIVES:,}")


def _require_number(name: str, value: object, least: float, most: float) -> None:
    if isinstance(value, bool) or not (isinstance(value, Real) and least <= value <= most):  # type: ignore[operator]
        raise BitlaneError(f"{name} is {value!r:.40}; give a number from {least:g} to {most:g}")


def _require_whole_number(name: str, value: object) -> None:
    if isinstance(value, bool) or not (isinstance(value, Integral) and int(value) >= 0):
        raise BitlaneError(f"{name} is {value!r:.40}; give a whole number, 0 or more")


def not_finite() -> BitlaneError:
    return BitlaneError(
        "the model's logits are NaN or infinite: a key or value overflowed the range of the float16 cache, "
        "or the weights are damaged; download or convert the file again"
    )
