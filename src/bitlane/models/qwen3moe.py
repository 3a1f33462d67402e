"""Qwen3 with a mixture of experts in place of each feed-forward net."""

from dataclasses import dataclass
from typing import Self

from bitlane.models.attention import AttentionSettings, SelfAttention
from bitlane.models.decoder import Decoder
from bitlane.models.experts import ExpertSettings, MixtureOfExperts
from bitlane.models.keys import Keys
from bitlane.models.layers import Block
from bitlane.models.parameters import Parameters
from bitlane.models.settings import DecoderSettings


@dataclass(frozen=True)
class Settings:
    decoder: DecoderSettings
    attention: tuple[AttentionSettings, ...]  # for each layer
    experts: tuple[ExpertSettings, ...]

    @classmethod
    def read(cls, keys: Keys) -> Self:
        decoder = DecoderSettings.read(keys)
        attention = decoder.each_layer(keys, AttentionSettings.read)
        return cls(decoder, attention, decoder.each_layer(keys, ExpertSettings.read))


def layer(p: Parameters, s: Settings) -> Block:
    mixer = SelfAttention(p, s.decoder, s.attention[p.layer], normed=True)
    return Block(p, s.decoder, mixer, MixtureOfExperts(p, s.decoder.width, s.experts[p.layer]))


def build(p: Parameters) -> Decoder:
    s = Settings.read(p.keys)
    return Decoder(p, s.decoder, lambda p: layer(p, s))
