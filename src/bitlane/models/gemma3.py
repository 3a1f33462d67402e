"""Gemma 3: a sliding window in most layers, GELU gates, and a norm at both ends of each branch."""

import math
from collections.abc import Callable
from dataclasses import replace

from bitlane import ops
from bitlane.models.attention import WINDOW_KEY, AttentionSettings, SelfAttention, read_window
from bitlane.models.decoder import Decoder
from bitlane.models.keys import Keys
from bitlane.models.layers import FeedForward, Layer, Norm
from bitlane.models.llama import Settings
from bitlane.models.parameters import Parameters
from bitlane.models.rope import RopeSettings
from bitlane.models.settings import DecoderSettings, hidden_width
from bitlane.ops.attention import NO_WINDOW
from bitlane.tensor import Tensor

DEPTH_OF_27B = 62  # which scales its scores otherwise, though no key says so


def read_decoder(keys: Keys, *own: str, logit_cap: float = 0) -> DecoderSettings:
    keys.require("hidden_activation", "gelu_pytorch_tanh", "gelu_new", "gelu", "geglu")
    decoder = DecoderSettings.read(keys, own=[WINDOW_KEY, "final_logit_softcapping", "hidden_activation", *own])
    logit_cap = keys.real("final_logit_softcapping", logit_cap)
    return replace(decoder, embedding_factor=math.sqrt(decoder.width), logit_cap=logit_cap)


def read_attention(keys: Keys, period: int | None, local_suffix: str = "") -> AttentionSettings:
    """Windowed layers have a rope of their own, and sizes whose keys end in `local_suffix`."""
    if (window := read_window(keys, period)) == NO_WINDOW:
        return AttentionSettings.read(keys)
    own = AttentionSettings.read_heads(keys, local_suffix)
    return replace(own, rope=RopeSettings.read_local(keys, own.size, local_suffix), window=window)


def read_settings(keys: Keys) -> Settings:
    def attention(keys: Keys) -> AttentionSettings:
        own = read_attention(keys, period=6)
        return replace(own, scale=math.sqrt(own.heads / decoder.width)) if decoder.depth == DEPTH_OF_27B else own

    decoder = read_decoder(keys)
    return Settings(decoder, decoder.each_layer(keys, attention), decoder.each_layer(keys, hidden_width))


class NormedFeedForward:
    def __init__(self, p: Parameters, s: DecoderSettings, hidden: int) -> None:
        self.norm = Norm(p, "ffn_norm", s.width, s.eps)
        self.feed_forward = FeedForward(p, s.width, hidden, activation=ops.gelu_tanh_mul)

    def __call__(self, x: Tensor) -> Tensor:
        return self.feed_forward(self.norm(x))


class Block:
    def __init__(
        self, p: Parameters, s: DecoderSettings, mixer: Layer, feed_forward: Callable[[Tensor], Tensor]
    ) -> None:
        """`feed_forward` takes the stream as it is."""
        self.mixer, self.feed_forward = mixer, feed_forward
        self.before_mixer, self.after_mixer, self.after_feed_forward = (
            Norm(p, name, s.width, s.eps) for name in ("attn_norm", "post_attention_norm", "post_ffw_norm")
        )

    def __call__(self, x: Tensor, batch: ops.Batch) -> Tensor:
        x = ops.add(x, self.after_mixer(self.mixer(self.before_mixer(x), batch)))
        return ops.add(x, self.after_feed_forward(self.feed_forward(x)))


def layer(p: Parameters, s: Settings) -> Block:
    mixer = SelfAttention(p, s.decoder, s.attention[p.layer], normed=True)
    return Block(p, s.decoder, mixer, NormedFeedForward(p, s.decoder, s.hidden[p.layer]))


def build(p: Parameters) -> Decoder:
    s = read_settings(p.keys)
    return Decoder(p, s.decoder, lambda p: layer(p, s))
