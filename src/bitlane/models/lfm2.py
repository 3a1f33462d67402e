"""LFM2 and LFM2.5: gated short convolutions, with attention in a few layers."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

from bitlane import ops
from bitlane.models.attention import AttentionSettings, SelfAttention
from bitlane.models.decoder import Decoder
from bitlane.models.experts import ExpertSettings, MixtureOfExperts
from bitlane.models.keys import Keys
from bitlane.models.layers import Block, FeedForward, Linear, Norm, ShortConv
from bitlane.models.parameters import Parameters
from bitlane.models.settings import DecoderSettings, hidden_width
from bitlane.tensor import Tensor


@dataclass(frozen=True)
class Settings:
    decoder: DecoderSettings
    attention: tuple[AttentionSettings | None, ...]  # for each layer; None for a convolution
    feed_forward: tuple[int | ExpertSettings, ...]  # a hidden width, or experts
    taps: int

    @classmethod
    def read(cls, keys: Keys, feed_forward: Callable[[Keys], int | ExpertSettings] = hidden_width) -> Self:
        def attention(keys: Keys) -> AttentionSettings | None:
            return AttentionSettings.read(keys) if keys.count("attention.head_count_kv", least=0) else None

        decoder, taps = DecoderSettings.read(keys), keys.count("shortconv.l_cache", least=2)
        return cls(decoder, decoder.each_layer(keys, attention), decoder.each_layer(keys, feed_forward), taps)


class GatedConv:
    def __init__(self, p: Parameters, width: int, taps: int) -> None:
        self.project = Linear(p, "shortconv.in_proj", 3 * width, width)
        self.conv = ShortConv(p, "shortconv.conv", width, taps, silu=False)
        self.out = Linear(p, "shortconv.out_proj", width, width)

    def __call__(self, x: Tensor, batch: ops.Batch) -> Tensor:
        width = x.shape[1]
        b, c, x = self.project(x).split(width, width, width)
        return self.out(ops.mul(c, self.conv(ops.mul(b, x), batch)))


def layer(p: Parameters, s: Settings) -> Block:
    width, attention = s.decoder.width, s.attention[p.layer]
    mixer = SelfAttention(p, s.decoder, attention, normed=True) if attention else GatedConv(p, width, s.taps)
    own = s.feed_forward[p.layer]
    return Block(
        p, s.decoder, mixer, FeedForward(p, width, own) if isinstance(own, int) else MixtureOfExperts(p, width, own)
    )


def decoder(p: Parameters, s: Settings) -> Decoder:
    width, eps = s.decoder.width, s.decoder.eps
    return Decoder(p, s.decoder, lambda p: layer(p, s), final_norm=lambda p: Norm(p, "token_embd_norm", width, eps))


def build(p: Parameters) -> Decoder:
    return decoder(p, Settings.read(p.keys))
