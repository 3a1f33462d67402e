"""Grouped-query attention with rotary positions and a cache."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from bitlane import ops
from bitlane.models.keys import Keys, unusable
from bitlane.models.layers import Linear, Norm
from bitlane.models.parameters import Parameters
from bitlane.models.rope import RopeSettings
from bitlane.models.settings import DecoderSettings
from bitlane.ops.attention import NO_WINDOW
from bitlane.ops.rope import Temperature
from bitlane.tensor import F32, Tensor

WINDOW_KEY, PATTERN_KEY = "attention.sliding_window", "attention.sliding_window_pattern"


@dataclass(frozen=True)
class AttentionSettings:
    heads: int
    key_heads: int
    size: int  # of a head
    rope: RopeSettings | None
    scale: float = 0.0  # of the scores; by default one over the root of the size
    window: int = NO_WINDOW
    temperature: Temperature | None = None

    @classmethod
    def read(cls, keys: Keys) -> Self:
        own = cls.read_heads(keys)
        return cls(own.heads, own.key_heads, own.size, RopeSettings.read(keys, own.size))

    @classmethod
    def read_heads(cls, keys: Keys, suffix: str = "") -> Self:
        """With no rope. The keys of the head size end in `suffix`."""
        heads = keys.count("attention.head_count")
        key_heads = keys.count("attention.head_count_kv", heads)
        if heads % key_heads:
            raise unusable(keys.file, f"its {heads} attention heads are no multiple of its {key_heads} key heads")
        size = keys.count(f"attention.key_length{suffix}", keys.columns("attn_output.weight") // heads)
        keys.require(f"attention.value_length{suffix}", size)
        return cls(heads, key_heads, size, None)


def read_window(keys: Keys, period: int | None) -> int:
    """Of one layer. The pattern marks each windowed layer, or gives the global ones' period: by default `period`."""
    if isinstance(keys.of_layer(None).value(PATTERN_KEY, period), list):
        is_windowed = bool(keys.count(PATTERN_KEY, least=0, most=1))
    else:
        period = keys.count(PATTERN_KEY, period, least=0)
        is_windowed = not period or ((keys.layer or 0) + 1) % period != 0
    return min(is_windowed * keys.count(WINDOW_KEY, 0, least=0) or NO_WINDOW, NO_WINDOW)


class SelfAttention:
    def __init__(
        self,
        p: Parameters,
        s: DecoderSettings,
        own: AttentionSettings,
        *,
        normed: bool,
        adjacent_pairs: bool = False,
        gated: bool = False,
        sinks: bool = False,
        normed_values: bool = False,
        input_width: int | None = None,
        cache_of: "SelfAttention | None" = None,
    ) -> None:
        """`normed` heads of q and k have an RMS norm. A `gated` q projection gives each head a gate too.

        `normed_values` have a norm with no weights, and may share the projection of the keys. A layer that reads the
        `cache_of` an earlier one makes only queries.
        """
        heads, key_heads, size, width = own.heads, own.key_heads, own.size, input_width or s.width
        self.settings, self.heads, self.size, self.eps = own, heads, size, s.eps
        self.adjacent_pairs, self.gated, self.stores = adjacent_pairs, gated, not cache_of
        self.slides = own.window != NO_WINDOW and p.window_pages > 0

        self.q = Linear(p, "attn_q", heads * size * (1 + gated), width)
        self.q_norm = Norm(p, "attn_q_norm", size, s.eps) if normed else None
        self.out = Linear(p, "attn_output", s.width, heads * size)
        self.sinks = p.vector("attn_sinks.weight", heads) if sinks else None
        self.frequencies = own.rope and p.constant(f"{p.prefix}rope_frequencies", own.rope.frequencies(p))
        if cache_of:
            if (cache_of.settings.key_heads, cache_of.size) != (key_heads, size):
                raise unusable(p.file, f"the heads of layer {p.layer} do not fit the cache that it shares")
            p.skip("attn_k", "attn_v", "attn_k_norm")
            self.keys: Tensor = cache_of.keys
            self.values: Tensor = cache_of.values
            return
        self.k = Linear(p, "attn_k", key_heads * size, width)
        self.k_norm = Norm(p, "attn_k_norm", size, s.eps) if normed else None
        self.v = Linear(p, "attn_v", key_heads * size, width) if p.has("attn_v.weight") or not normed_values else None
        self.v_norm = p.constant(f"{p.prefix}attn_v_norm", np.ones(size, F32)) if normed_values else None
        self.keys, self.values = (
            p.window_cache(name, key_heads, size, own.window) if self.slides else p.cache(name, key_heads, size)
            for name in ("keys", "values")
        )

    def __call__(self, x: Tensor, batch: ops.Batch, sight: ops.Batch | None = None) -> Tensor:
        """With `sight`, each row sees what it would from its position there."""
        own = self.settings
        batch = batch.windowed if self.slides else batch
        q, gate = self.q(x).reshape(batch.rows, self.heads, -1), None
        if self.stores:
            self.store(x, batch)
        if self.gated:
            q, gate = q.split(self.size, self.size)
        q = self._rotated(self.q_norm(q) if self.q_norm else q, batch, own.temperature)
        y = ops.attention(
            q, self.keys, self.values, sight or batch, gate, scale=own.scale, window=own.window, sinks=self.sinks
        )
        return self.out(y.reshape(batch.rows, -1))

    def store(self, x: Tensor, batch: ops.Batch) -> None:
        """Puts the rows' keys and values into the cache."""
        k = self.k(x).reshape(batch.rows, -1, self.size)
        v = self.v(x).reshape(*k.shape) if self.v else k
        ops.store_cache(self.keys, self._rotated(self.k_norm(k) if self.k_norm else k, batch), batch)
        ops.store_cache(self.values, ops.rms_norm(v, self.v_norm, self.eps) if self.v_norm else v, batch)

    def _rotated(self, x: Tensor, batch: ops.Batch, temperature: Temperature | None = None) -> Tensor:
        if not (self.settings.rope and self.frequencies):
            return x
        magnitude, adjacent = self.settings.rope.magnitude, self.adjacent_pairs
        return ops.rope(x, self.frequencies, batch, adjacent=adjacent, magnitude=magnitude, temperature=temperature)
