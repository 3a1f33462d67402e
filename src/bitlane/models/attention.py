"""Grouped-query attention with rotary positions and a cache."""

from dataclasses import dataclass
from typing import Self

from bitlane import ops
from bitlane.models.keys import Keys, unusable
from bitlane.models.layers import Linear, Norm
from bitlane.models.parameters import Parameters
from bitlane.models.rope import RopeSettings
from bitlane.models.settings import DecoderSettings
from bitlane.tensor import Tensor


@dataclass(frozen=True)
class AttentionSettings:
    heads: int
    key_heads: int
    size: int  # of a head
    rope: RopeSettings

    @classmethod
    def read(cls, keys: Keys) -> Self:
        heads = keys.count("attention.head_count")
        key_heads = keys.count("attention.head_count_kv", heads)
        if heads % key_heads:
            raise unusable(keys.file, f"its {heads} attention heads are no multiple of its {key_heads} key heads")
        size = keys.count("attention.key_length", keys.rows("attn_k.weight") // key_heads)
        keys.require("attention.value_length", size)
        return cls(heads, key_heads, size, RopeSettings.read(keys, size))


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
    ) -> None:
        """`normed` heads of q and k have an RMS norm. A `gated` q projection gives each head a gate too."""
        heads, key_heads, size = own.heads, own.key_heads, own.size
        self.settings, self.heads, self.size = own, heads, size
        self.adjacent_pairs, self.gated = adjacent_pairs, gated

        self.q = Linear(p, "attn_q", heads * size * (1 + gated), s.width)
        self.k = Linear(p, "attn_k", key_heads * size, s.width)
        self.v = Linear(p, "attn_v", key_heads * size, s.width)
        self.out = Linear(p, "attn_output", s.width, heads * size)
        self.norms = (Norm(p, "attn_q_norm", size, s.eps), Norm(p, "attn_k_norm", size, s.eps)) if normed else None
        self.frequencies = p.constant(f"{p.prefix}rope_frequencies", own.rope.frequencies(p))
        self.keys, self.values = p.cache("keys", key_heads, size), p.cache("values", key_heads, size)

    def __call__(self, x: Tensor, batch: ops.Batch) -> Tensor:
        rows = batch.rows
        q, gate = self.q(x).reshape(rows, self.heads, -1), None
        k, v = self.k(x).reshape(rows, -1, self.size), self.v(x).reshape(rows, -1, self.size)
        if self.gated:
            q, gate = q.split(self.size, self.size)
        if self.norms:
            q, k = self.norms[0](q), self.norms[1](k)
        ops.store_cache(self.keys, self._rotated(k, batch), batch)
        ops.store_cache(self.values, v, batch)
        q = self._rotated(q, batch)
        return self.out(ops.attention(q, self.keys, self.values, batch, gate).reshape(rows, -1))

    def _rotated(self, x: Tensor, batch: ops.Batch) -> Tensor:
        magnitude = self.settings.rope.magnitude
        return ops.rope(x, self.frequencies, batch, adjacent=self.adjacent_pairs, magnitude=magnitude)
