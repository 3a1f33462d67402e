"""Llama 1 to 3, and the models that copy them, such as SmolLM2."""

from dataclasses import dataclass
from typing import Self

from bitlane.models.attention import AttentionSettings, SelfAttention
from bitlane.models.decoder import Decoder
from bitlane.models.keys import Keys
from bitlane.models.layers import Block, FeedForward
from bitlane.models.parameters import Parameters
from bitlane.models.settings import DecoderSettings, hidden_width


@dataclass(frozen=True)
class Settings:
    decoder: DecoderSettings
    attention: tuple[AttentionSettings, ...]  # for each layer
    hidden: tuple[int, ...]

    @classmethod
    def read(cls, keys: Keys) -> Self:
        keys.require("expert_count", 0)
        decoder = DecoderSettings.read(keys)
        return cls(decoder, decoder.each_layer(keys, AttentionSettings.read), decoder.each_layer(keys, hidden_width))


def layer(p: Parameters, s: Settings) -> Block:
    mixer = SelfAttention(p, s.decoder, s.attention[p.layer], normed=False, adjacent_pairs=True)
    return Block(p, s.decoder, mixer, FeedForward(p, s.decoder.width, s.hidden[p.layer]))


def build(p: Parameters) -> Decoder:
    s = Settings.read(p.keys)
    return Decoder(p, s.decoder, lambda p: layer(p, s))
