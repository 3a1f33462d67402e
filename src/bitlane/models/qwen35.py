"""Qwen3.5 and later: gated delta nets, with gated attention in every fourth layer."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from bitlane import ops
from bitlane.models.attention import AttentionSettings, SelfAttention
from bitlane.models.decoder import Decoder
from bitlane.models.keys import Keys, unusable
from bitlane.models.layers import Block, FeedForward, Layer, Linear, Norm, ShortConv
from bitlane.models.parameters import Parameters
from bitlane.models.settings import DecoderSettings, hidden_width
from bitlane.tensor import Tensor


@dataclass(frozen=True)
class DeltaNetSettings:
    heads: int
    key_heads: int
    size: int  # of a head
    taps: int

    @classmethod
    def read(cls, keys: Keys) -> Self:
        heads, key_heads = keys.count("ssm.time_step_rank"), keys.count("ssm.group_count")
        if heads % key_heads:
            raise unusable(keys.file, f"its {heads} delta-net heads are no multiple of its {key_heads} key heads")
        if 1 < key_heads < heads:
            keys.require("ssm.v_head_reordered", True)
        size = keys.count("ssm.state_size")
        keys.require("ssm.inner_size", heads * size)
        return cls(heads, key_heads, size, keys.count("ssm.conv_kernel", least=2))


MixerSettings = AttentionSettings | DeltaNetSettings


def read_mixer(keys: Keys) -> MixerSettings:
    by_interval = ((keys.layer or 0) + 1) % keys.count("full_attention_interval", 4) != 0
    is_recurrent = keys.count("attention.recurrent_layers", by_interval, least=0)
    return DeltaNetSettings.read(keys) if is_recurrent else AttentionSettings.read(keys)


@dataclass(frozen=True)
class Settings:
    decoder: DecoderSettings
    mixers: tuple[MixerSettings, ...]  # for each layer
    hidden: tuple[int, ...]

    @classmethod
    def read(cls, keys: Keys) -> Self:
        decoder = DecoderSettings.read(keys)
        return cls(decoder, decoder.each_layer(keys, read_mixer), decoder.each_layer(keys, hidden_width))


class GatedDeltaNet:
    def __init__(self, p: Parameters, s: DecoderSettings, own: DeltaNetSettings) -> None:
        heads, size = own.heads, own.size
        self.settings, self.size = own, size
        self.widths = (own.key_heads * size, own.key_heads * size, heads * size)

        self.qkv = Linear(p, "attn_qkv", sum(self.widths), s.width)
        self.gate = Linear(p, "attn_gate", heads * size, s.width)
        self.alpha = Linear(p, "ssm_alpha", heads, s.width)
        self.beta = Linear(p, "ssm_beta", heads, s.width)
        self.conv = ShortConv(p, "ssm_conv1d", sum(self.widths), own.taps, silu=True)
        self.rate, self.alpha_bias = p.vector("ssm_a", heads), p.vector("ssm_dt.bias", heads)
        self.states = p.states("delta_state", heads, size, size)
        self.norm = Norm(p, "ssm_norm", size, s.eps)
        self.out = Linear(p, "ssm_out", s.width, heads * size)

    def __call__(self, x: Tensor, batch: ops.Batch) -> Tensor:
        rows = batch.rows
        qkv, gate, alpha, beta = self.qkv(x), self.gate(x), self.alpha(x), self.beta(x)
        q, k, v = (part.reshape(rows, -1, self.size) for part in self.conv(qkv, batch).split(*self.widths))
        y = ops.delta_rule(
            self.states, batch, q, k, v, alpha=alpha, beta=beta, rate=self.rate, alpha_bias=self.alpha_bias
        )
        return self.out(ops.silu_mul(gate, self.norm(y).reshape(rows, -1)))


def block(p: Parameters, s: DecoderSettings, own: MixerSettings, feed_forward: Callable[[Tensor], Tensor]) -> Block:
    mixer: Layer
    if isinstance(own, DeltaNetSettings):
        mixer = GatedDeltaNet(p, s, own)
    else:
        mixer = SelfAttention(p, s, own, normed=True, gated=True)
    return Block(p, s, mixer, feed_forward, second_norm="post_attention_norm")


def layer(p: Parameters, s: Settings) -> Block:
    return block(p, s.decoder, s.mixers[p.layer], FeedForward(p, s.decoder.width, s.hidden[p.layer]))


def build(p: Parameters) -> Decoder:
    s = Settings.read(p.keys)
    return Decoder(p, s.decoder, lambda p: layer(p, s))
