"""Llama 1 to 3, and the models that copy them, such as SmolLM2."""

from bitlane.models.attention import SelfAttention
from bitlane.models.decoder import Decoder
from bitlane.models.layers import Block, FeedForward
from bitlane.models.parameters import Parameters


def layer(p: Parameters) -> Block:
    return Block(p, SelfAttention(p, normed=False, adjacent_pairs=True), FeedForward(p))


def build(p: Parameters) -> Decoder:
    p.require("expert_count", 0)
    return Decoder(p, layer)
