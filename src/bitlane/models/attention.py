"""Grouped-query attention with rotary positions and a cache."""

from dataclasses import replace

import numpy as np

from bitlane import ops
from bitlane.models.layers import Linear, Norm
from bitlane.models.parameters import Parameters
from bitlane.tensor import F32, Array, Tensor


class SelfAttention:
    def __init__(self, p: Parameters, *, normed: bool, adjacent_pairs: bool = False, gated: bool = False) -> None:
        """`normed` heads of q and k have an RMS norm. A `gated` q projection gives each head a gate too."""
        if p.has("attn_qkv.weight"):
            raise p.unsupported(f"a fused {p.prefix}attn_qkv.weight for attention")
        self.heads = heads = p.count("attention.head_count")
        key_heads = p.count("attention.head_count_kv", heads)
        if heads % key_heads:
            raise p.unusable(f"its {heads} attention heads are no multiple of its {key_heads} key heads")
        self.size = size = p.count("attention.key_length", p.rows("attn_k.weight") // key_heads)
        p.require("attention.value_length", size)
        self.adjacent_pairs, self.gated = adjacent_pairs, gated

        self.q = Linear(p, "attn_q", heads * size * (1 + gated), p.width)
        self.k = Linear(p, "attn_k", key_heads * size, p.width)
        self.v = Linear(p, "attn_v", key_heads * size, p.width)
        self.out = Linear(p, "attn_output", p.width, heads * size)
        self.norms = (Norm(p, "attn_q_norm", size), Norm(p, "attn_k_norm", size)) if normed else None
        self.frequencies = p.constant(f"{p.prefix}rope_frequencies", rope_frequencies(p, size))
        self.keys, self.values = p.cache("keys", key_heads, size), p.cache("values", key_heads, size)

    def __call__(self, x: Tensor, position: Tensor) -> Tensor:
        tokens = x.shape[0]
        q, gate = self.q(x).reshape(tokens, self.heads, -1), None
        k, v = self.k(x).reshape(tokens, -1, self.size), self.v(x).reshape(tokens, -1, self.size)
        if self.gated:
            q, gate = q.split(self.size, self.size)
        if self.norms:
            q, k = self.norms[0](q), self.norms[1](k)
        ops.store_cache(self.keys, ops.rope(k, self.frequencies, position, adjacent=self.adjacent_pairs), position)
        ops.store_cache(self.values, v, position)
        q = ops.rope(q, self.frequencies, position, adjacent=self.adjacent_pairs)
        return self.out(ops.attention(q, self.keys, self.values, position, gate).reshape(tokens, -1))


def rope_frequencies(p: Parameters, head_size: int) -> Array:
    """Radians a token, for each pair. With text alone, Qwen's sections of the pairs all turn by the position."""
    p.require("rope.scaling.type", "linear", "none")
    p.require("rope.scaling.attn_factor", 1)
    p.require("rope.scaling.alpha", 0)
    if (whole := replace(p, prefix="")).has("rope_factors_long.weight"):
        raise p.unsupported("LongRoPE")
    pairs = p.count("rope.dimension_count", head_size, least=2, most=head_size) // 2
    frequencies = (p.real("rope.freq_base", 0) or 10_000) ** -(np.arange(pairs) / pairs)
    if p.setting("rope.scaling.type", "linear") == "linear":
        frequencies /= p.real("rope.scaling.factor", p.real("rope.scale_linear", 1)) or 1
    if whole.has("rope_freqs.weight"):
        frequencies /= whole.values("rope_freqs.weight", pairs)
    return np.asarray(frequencies, F32)
