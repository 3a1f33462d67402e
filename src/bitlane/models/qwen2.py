"""Qwen2 and Qwen2.5: Llama with biases on the queries, keys and values, and rotary pairs half a head apart."""

from bitlane.models.attention import SelfAttention
from bitlane.models.decoder import Decoder
from bitlane.models.layers import Block, FeedForward
from bitlane.models.llama import Settings
from bitlane.models.parameters import Parameters


def layer(p: Parameters, s: Settings) -> Block:
    mixer = SelfAttention(p, s.decoder, s.attention[p.layer], normed=False)
    return Block(p, s.decoder, mixer, FeedForward(p, s.decoder.width, s.hidden[p.layer]))


def build(p: Parameters) -> Decoder:
    s = Settings.read(p.keys)
    return Decoder(p, s.decoder, lambda p: layer(p, s))
