"""How fast each pair of a head turns with the position, and the ways to stretch that over a longer context."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from bitlane.models.keys import Keys, unsupported, unusable
from bitlane.models.parameters import Parameters
from bitlane.tensor import F32, Array


@dataclass(frozen=True)
class Yarn:
    """Peng et al., 2023: pairs that turn often in the first context keep their speed, and slow pairs are stretched."""

    first_context: int
    many_turns: float
    few_turns: float
    whole_pairs: bool  # the ramp between the two starts and ends at a pair

    def stretched_shares(self, pairs: int, base: float) -> Array:
        """For each pair, from 0 where it keeps its speed to 1."""
        start, end = (
            pairs * math.log(self.first_context / (math.tau * turns), base)
            for turns in (self.many_turns, self.few_turns)
        )
        if self.whole_pairs:
            start, end = math.floor(start), math.ceil(end)
        start, end = max(start, 0), min(end, 2 * pairs - 1)
        return np.clip((np.arange(pairs) - start) / max(end - start, 1e-3), 0, 1)


@dataclass(frozen=True)
class RopeSettings:
    """With text alone, Qwen's sections of the pairs all turn by the position, so they need no setting."""

    pairs: int
    base: float
    stretch: float
    yarn: Yarn | None  # without it, all pairs are stretched alike
    magnitude: float  # multiplies cos and sin
    is_local: bool = False  # of a windowed layer, which the file's factors are not for

    @classmethod
    def read(cls, keys: Keys, head_size: int, *, whole_pairs: bool = True) -> Self:
        """`whole_pairs` is the default for YaRN."""
        keys.require("rope.scaling.type", "linear", "none", "yarn")
        keys.require("rope.scaling.alpha", 0)
        if keys.of_layer(None).has("rope_factors_long.weight"):
            raise unsupported(keys.file, "LongRoPE")
        kind, base = keys.value("rope.scaling.type", "linear"), keys.real("rope.freq_base", 0) or 10_000.0
        stretch = 1.0 if kind == "none" else keys.real("rope.scaling.factor", keys.real("rope.scale_linear", 1)) or 1.0
        yarn, magnitude = None, keys.real("rope.scaling.attn_factor", 1) or 1.0
        if kind == "yarn":
            if base <= 1:
                raise unusable(keys.file, f"{keys.architecture}.rope.freq_base is {base}, too small for YaRN")
            yarn, magnitude = _read_yarn(keys, whole_pairs), magnitude * _yarn_magnitude(keys, stretch)
        pairs = keys.count("rope.dimension_count", head_size, least=2, most=head_size) // 2
        return cls(pairs, base, stretch, yarn, magnitude)

    @classmethod
    def read_local(cls, keys: Keys, head_size: int, suffix: str) -> Self:
        """For layers whose window is short enough to need no stretching."""
        pairs = keys.count(f"rope.dimension_count{suffix}", head_size, least=2, most=head_size) // 2
        return cls(pairs, keys.real("rope.freq_base_swa", 0) or 10_000.0, 1.0, None, 1.0, is_local=True)

    def frequencies(self, p: Parameters) -> Array:
        """Radians a token, for each pair. Llama 3 keeps a further divisor for each in a tensor."""
        shares = self.yarn.stretched_shares(self.pairs, self.base) if self.yarn else 1
        frequencies = self.base ** -(np.arange(self.pairs) / self.pairs) * (1 - shares + shares / self.stretch)
        if (whole := p.of_model()).has("rope_freqs.weight") and not self.is_local:
            frequencies /= whole.values("rope_freqs.weight", self.pairs)
        return np.asarray(frequencies, F32)


def first_context(keys: Keys) -> int:
    """The one that the model was trained for before it was stretched."""
    return keys.count("rope.scaling.original_context_length", 0, least=0) or keys.count("context_length")


def _read_yarn(keys: Keys, whole_pairs: bool) -> Yarn:
    keys.require("rope.scaling.yarn_ext_factor", 1, -1)
    return Yarn(
        first_context=first_context(keys),
        many_turns=keys.real("rope.scaling.yarn_beta_fast", 0) or 32,
        few_turns=keys.real("rope.scaling.yarn_beta_slow", 0) or 1,
        whole_pairs=bool(keys.count("rope.scaling.yarn_truncate", whole_pairs, least=0, most=1)),
    )


def _yarn_magnitude(keys: Keys, stretch: float) -> float:
    growth = 0.1 * math.log(max(stretch, 1))
    usual = (1 + growth) / (1 + growth * keys.real("rope.scaling.yarn_log_multiplier", 0))
    given = keys.real("rope.scaling.yarn_attn_factor", 0)
    # The converter gives this key transformers' attention_factor, which is the magnitude. It also gives it
    # DeepSeek's attn_factor, which is there to cancel the usual one.
    return 1.0 if math.isclose(given * usual, 1, rel_tol=1e-5) else given or usual
