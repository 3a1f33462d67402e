"""Ministral 3 and Devstral 2: Llama, whose queries grow sharper with each multiple of the first context."""

from dataclasses import replace

from bitlane.models import llama
from bitlane.models.attention import AttentionSettings
from bitlane.models.decoder import Decoder
from bitlane.models.keys import Keys
from bitlane.models.parameters import Parameters
from bitlane.models.rope import first_context
from bitlane.models.settings import DecoderSettings, hidden_width
from bitlane.ops.rope import Temperature

TEMPERATURE_KEY = "attention.temperature_scale"


def read_attention(keys: Keys) -> AttentionSettings:
    growth = keys.real(TEMPERATURE_KEY, 0)
    return replace(
        AttentionSettings.read(keys), temperature=Temperature(growth, first_context(keys)) if growth else None
    )


def build(p: Parameters) -> Decoder:
    p.keys.require("expert_count", 0)
    decoder = DecoderSettings.read(p.keys, own=[TEMPERATURE_KEY])
    s = llama.Settings(decoder, decoder.each_layer(p.keys, read_attention), decoder.each_layer(p.keys, hidden_width))
    return Decoder(p, decoder, lambda p: llama.layer(p, s))
