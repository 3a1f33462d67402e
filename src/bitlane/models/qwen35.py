"""Qwen3.5 and later: gated delta nets, with gated attention in every fourth layer."""

from collections.abc import Callable

from bitlane import ops
from bitlane.models.attention import SelfAttention
from bitlane.models.decoder import Decoder
from bitlane.models.layers import Block, FeedForward, Linear, Norm, ShortConv
from bitlane.models.parameters import Parameters
from bitlane.tensor import Tensor


class GatedDeltaNet:
    def __init__(self, p: Parameters) -> None:
        heads, key_heads = p.count("ssm.time_step_rank"), p.count("ssm.group_count")
        if heads % key_heads:
            raise p.unusable(f"its {heads} delta-net heads are no multiple of its {key_heads} key heads")
        self.size = size = p.count("ssm.state_size")
        p.require("ssm.inner_size", heads * size)
        self.widths = (key_heads * size, key_heads * size, heads * size)

        self.qkv = Linear(p, "attn_qkv", sum(self.widths), p.width)
        self.gate = Linear(p, "attn_gate", heads * size, p.width)
        self.alpha = Linear(p, "ssm_alpha", heads, p.width)
        self.beta = Linear(p, "ssm_beta", heads, p.width)
        self.conv = ShortConv(p, "ssm_conv1d", sum(self.widths), p.count("ssm.conv_kernel", least=2), silu=True)
        self.rate, self.alpha_bias = p.vector("ssm_a", heads), p.vector("ssm_dt.bias", heads)
        self.state = p.state("delta_state", heads, size, size)
        self.norm = Norm(p, "ssm_norm", size)
        self.out = Linear(p, "ssm_out", p.width, heads * size)

    def __call__(self, x: Tensor, position: Tensor) -> Tensor:
        tokens = x.shape[0]
        qkv, gate, alpha, beta = self.qkv(x), self.gate(x), self.alpha(x), self.beta(x)
        q, k, v = (part.reshape(tokens, -1, self.size) for part in self.conv(qkv).split(*self.widths))
        y = ops.delta_rule(self.state, q, k, v, alpha=alpha, beta=beta, rate=self.rate, alpha_bias=self.alpha_bias)
        return self.out(ops.silu_mul(gate, self.norm(y).reshape(tokens, -1)))


def layer(p: Parameters, feed_forward: Callable[[Parameters], Callable[[Tensor], Tensor]] = FeedForward) -> Block:
    by_interval = (p.layer + 1) % p.count("full_attention_interval", 4) != 0
    recurrent = p.count("attention.recurrent_layers", by_interval, least=0)
    mixer = GatedDeltaNet(p) if recurrent else SelfAttention(p, normed=True, gated=True)
    return Block(p, mixer, feed_forward(p), second_norm="post_attention_norm")


def build(p: Parameters) -> Decoder:
    return Decoder(p, layer)
