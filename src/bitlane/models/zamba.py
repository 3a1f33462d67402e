"""Zamba (Glorioso et al., 2024): Mamba in every layer. Some first run a shared attention block, on their own cache."""

import math
from dataclasses import dataclass, replace
from typing import Self

from bitlane import ops
from bitlane.models.attention import AttentionSettings, SelfAttention
from bitlane.models.decoder import Decoder
from bitlane.models.keys import Keys
from bitlane.models.layers import FeedForward, Linear, Norm
from bitlane.models.mamba import Mamba, MambaSettings
from bitlane.models.parameters import Parameters
from bitlane.models.settings import DecoderSettings, hidden_width
from bitlane.tensor import Tensor


@dataclass(frozen=True)
class Settings:
    decoder: DecoderSettings
    mamba: MambaSettings
    hybrid_layers: tuple[int, ...]  # which run the block; it is stored under the first

    @classmethod
    def read(cls, keys: Keys) -> Self:
        keys.require("hidden_activation", "gelu")
        keys.require("rope.dimension_count", 0)
        decoder = DecoderSettings.read(keys, own=["hidden_activation"])
        key_heads = decoder.each_layer(keys, lambda keys: keys.count("attention.head_count_kv", least=0))
        return cls(decoder, MambaSettings.read(keys), tuple(layer for layer, heads in enumerate(key_heads) if heads))


class SharedBlock:
    """It reads the stream and the token's embedding side by side, and has no residual sums."""

    def __init__(self, p: Parameters, s: DecoderSettings, stored_under: int) -> None:
        keys = p.keys.of_layer(stored_under)
        shared, own = replace(p, prefix=keys.prefix), AttentionSettings.read_heads(keys)
        own = replace(own, scale=math.sqrt(2 / own.size))
        self.norm = Norm(shared, "post_attention_norm", 2 * s.width, s.eps)
        self.attention = SelfAttention(shared, s, own, normed=False, input_width=2 * s.width)
        self.feed_forward_norm = Norm(shared, "ffn_norm", s.width, s.eps)
        self.feed_forward = FeedForward(shared, s.width, hidden_width(keys), activation=ops.gelu_mul)
        self.mix = Linear(p, "ssm_mix", s.width, s.width)

    def __call__(self, x: Tensor, embedding: Tensor, batch: ops.Batch) -> Tensor:
        x = self.attention(self.norm(ops.concat([x, embedding], axis=1)), batch)
        return self.mix(self.feed_forward(self.feed_forward_norm(x)))


class Layer:
    def __init__(self, p: Parameters, s: Settings) -> None:
        self.block = SharedBlock(p, s.decoder, s.hybrid_layers[0]) if p.layer in s.hybrid_layers else None
        self.norm, self.mamba = Norm(p, "attn_norm", s.decoder.width, s.decoder.eps), Mamba(p, s.decoder.width, s.mamba)

    def __call__(self, x: Tensor, batch: ops.Batch, embedding: Tensor) -> Tensor:
        joined = ops.add(x, self.block(x, embedding, batch)) if self.block else x
        return ops.add(x, self.mamba(self.norm(joined), batch))


def build(p: Parameters) -> Decoder:
    s = Settings.read(p.keys)
    return Decoder(p, s.decoder, lambda p: Layer(p, s), layer_inputs=lambda x, _: [x] * s.decoder.depth)
