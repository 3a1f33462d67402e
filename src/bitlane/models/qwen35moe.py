"""Qwen3.5 with a mixture of experts, and one expert that all tokens share, in place of each feed-forward net."""

from dataclasses import dataclass
from typing import Self

from bitlane import ops
from bitlane.models import qwen35
from bitlane.models.decoder import Decoder
from bitlane.models.experts import ExpertSettings, MixtureOfExperts
from bitlane.models.keys import Keys
from bitlane.models.layers import Block, FeedForward, Linear
from bitlane.models.parameters import Parameters
from bitlane.models.settings import DecoderSettings
from bitlane.tensor import Tensor


@dataclass(frozen=True)
class Settings:
    decoder: DecoderSettings
    mixers: tuple[qwen35.MixerSettings, ...]  # for each layer
    experts: tuple[ExpertSettings, ...]

    @classmethod
    def read(cls, keys: Keys) -> Self:
        decoder = DecoderSettings.read(keys)
        return cls(decoder, decoder.each_layer(keys, qwen35.read_mixer), decoder.each_layer(keys, ExpertSettings.read))


class RoutedAndShared:
    def __init__(self, p: Parameters, width: int, own: ExpertSettings) -> None:
        self.experts = MixtureOfExperts(p, width, own)
        self.shared = FeedForward(p, width, p.keys.of_layer(p.layer).rows("ffn_gate_shexp.weight"), "_shexp")
        self.shared_gate = Linear(p, "ffn_gate_inp_shexp", 1, width)

    def __call__(self, x: Tensor) -> Tensor:
        ids, shares = self.experts.route(x)
        shared, shared_gate = self.shared(x), self.shared_gate(x)
        return ops.mix_experts(self.experts.routed(x, ids), shares, shared, shared_gate)


def layer(p: Parameters, s: Settings) -> Block:
    return qwen35.block(p, s.decoder, s.mixers[p.layer], RoutedAndShared(p, s.decoder.width, s.experts[p.layer]))


def build(p: Parameters) -> Decoder:
    s = Settings.read(p.keys)
    return Decoder(p, s.decoder, lambda p: layer(p, s))
