"""Qwen3: Llama with a norm on each head of the queries and keys, and rotary pairs half a head apart."""

from bitlane.models.attention import SelfAttention
from bitlane.models.decoder import Decoder
from bitlane.models.layers import Block, FeedForward
from bitlane.models.parameters import Parameters


def layer(p: Parameters) -> Block:
    return Block(p, SelfAttention(p, normed=True), FeedForward(p))


def build(p: Parameters) -> Decoder:
    return Decoder(p, layer)
