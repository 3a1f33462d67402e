"""LFM2 and LFM2.5: gated short convolutions, with attention in a few layers."""

from bitlane import ops
from bitlane.models.attention import SelfAttention
from bitlane.models.decoder import Decoder
from bitlane.models.layers import Block, FeedForward, Linear, ShortConv
from bitlane.models.parameters import Parameters
from bitlane.tensor import Tensor


class GatedConv:
    def __init__(self, p: Parameters) -> None:
        self.project = Linear(p, "shortconv.in_proj", 3 * p.width, p.width)
        self.conv = ShortConv(p, "shortconv.conv", p.width, p.count("shortconv.l_cache", least=2), silu=False)
        self.out = Linear(p, "shortconv.out_proj", p.width, p.width)

    def __call__(self, x: Tensor, position: Tensor) -> Tensor:
        width = x.shape[1]
        b, c, x = self.project(x).split(width, width, width)
        return self.out(ops.mul(c, self.conv(ops.mul(b, x))))


def layer(p: Parameters) -> Block:
    attends = p.count("attention.head_count_kv", least=0) > 0
    return Block(p, SelfAttention(p, normed=True) if attends else GatedConv(p), FeedForward(p))


def build(p: Parameters) -> Decoder:
    return Decoder(p, layer, final_norm="token_embd_norm")
