"""Nemotron-H with experts, such as Nemotron 3 Nano. A layer is one of Mamba-2, attention with no rope, and experts."""

from dataclasses import dataclass
from typing import Self

from bitlane import ops
from bitlane.models.attention import AttentionSettings, SelfAttention
from bitlane.models.decoder import Decoder
from bitlane.models.experts import ExpertSettings, MixtureOfExperts
from bitlane.models.keys import Keys, unusable
from bitlane.models.layers import Branch, Layer, Linear, ShortConv
from bitlane.models.parameters import Parameters
from bitlane.models.settings import DecoderSettings
from bitlane.tensor import Tensor


@dataclass(frozen=True)
class Mamba2Settings:
    inner: int  # channels
    heads: int
    groups: int  # of heads, which share b and c
    state_size: int
    taps: int

    @classmethod
    def read(cls, keys: Keys) -> Self:
        inner, heads, groups = map(keys.count, ("ssm.inner_size", "ssm.time_step_rank", "ssm.group_count"))
        if inner % heads or heads % groups:
            raise unusable(keys.file, f"its {inner} channels, {heads} heads and {groups} groups do not divide evenly")
        return cls(inner, heads, groups, keys.count("ssm.state_size"), keys.count("ssm.conv_kernel", least=2))


BranchSettings = Mamba2Settings | AttentionSettings | ExpertSettings


def read_branch(keys: Keys) -> BranchSettings:
    if keys.count("feed_forward_length", least=0):
        keys.require("moe_latent_size", 0)
        return ExpertSettings.read_sigmoids(keys, normalized=False)
    has_attention = keys.count("attention.head_count_kv", least=0)
    return AttentionSettings.read_heads(keys) if has_attention else Mamba2Settings.read(keys)


class Mamba2:
    def __init__(self, p: Parameters, s: DecoderSettings, own: Mamba2Settings) -> None:
        self.settings, self.eps = own, s.eps
        self.widths = (own.inner, own.groups * own.state_size, own.groups * own.state_size)  # of x, b and c

        self.project = Linear(p, "ssm_in", own.inner + sum(self.widths) + own.heads, s.width)
        self.conv = ShortConv(p, "ssm_conv1d", sum(self.widths), own.taps, silu=True)
        self.dt_bias, self.a, self.d = (p.vector(name, own.heads) for name in ("ssm_dt.bias", "ssm_a", "ssm_d"))
        self.states = p.states("scan_state", own.inner, own.state_size)
        self.norm = p.vector("ssm_norm.weight", own.groups, own.inner // own.groups)
        self.out = Linear(p, "ssm_out", s.width, own.inner)

    def __call__(self, x: Tensor, batch: ops.Batch) -> Tensor:
        own = self.settings
        gate, mixed, dt = self.project(x).split(own.inner, sum(self.widths), own.heads)
        u, b, c = self.conv(mixed, batch).split(*self.widths)
        b, c = b.reshape(batch.rows, own.groups, -1), c.reshape(batch.rows, own.groups, -1)
        y = ops.selective_scan(
            self.states, batch, u, dt=dt, dt_bias=self.dt_bias, a=self.a, b=b, c=c, d=self.d, gate=gate
        )
        return self.out(ops.rms_norm(y.reshape(batch.rows, own.groups, -1), self.norm, self.eps).reshape(*y.shape))


class SquaredReluExperts:
    """With one more that all tokens share."""

    def __init__(self, p: Parameters, width: int, own: ExpertSettings) -> None:
        self.experts = MixtureOfExperts(p, width, own, ops.relu_mul, gated=False)
        hidden = p.keys.of_layer(p.layer).rows("ffn_up_shexp.weight")
        self.up, self.down = Linear(p, "ffn_up_shexp", hidden, width), Linear(p, "ffn_down_shexp", width, hidden)

    def __call__(self, x: Tensor, batch: ops.Batch) -> Tensor:
        (ids, shares), up = self.experts.route(x), self.up(x)
        shared = self.down(ops.relu_mul(up, up))
        return ops.mix_experts(self.experts.routed(x, ids), shares, shared)


def branch(p: Parameters, s: DecoderSettings, own: BranchSettings) -> Layer:
    match own:
        case Mamba2Settings():
            return Mamba2(p, s, own)
        case AttentionSettings():
            return SelfAttention(p, s, own, normed=False)
        case ExpertSettings():
            return SquaredReluExperts(p, s.width, own)


def build(p: Parameters) -> Decoder:
    s = DecoderSettings.read(p.keys, own=["hidden_activation"])
    p.keys.require("hidden_activation", "relu2")
    branches = s.each_layer(p.keys, read_branch)
    return Decoder(p, s, lambda p: Branch(p, s, branch(p, s, branches[p.layer])))
