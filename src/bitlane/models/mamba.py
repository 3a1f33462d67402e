"""Mamba (Gu and Dao, 2023): a selective state space in every layer, and no attention."""

from dataclasses import dataclass
from typing import Self

from bitlane import ops
from bitlane.models.decoder import Decoder
from bitlane.models.keys import Keys, unusable
from bitlane.models.layers import Branch, Linear, ShortConv
from bitlane.models.parameters import Parameters
from bitlane.models.settings import DecoderSettings
from bitlane.tensor import Tensor


@dataclass(frozen=True)
class MambaSettings:
    inner: int  # channels
    groups: int  # runs of the channels, each of which selects by itself
    rank: int  # of the time step's projection
    state_size: int
    taps: int

    @classmethod
    def read(cls, keys: Keys) -> Self:
        keys.require("ssm.dt_b_c_rms", False)
        inner, groups = keys.count("ssm.inner_size"), keys.count("ssm.group_count", 1, least=0) or 1
        if inner % groups:
            raise unusable(keys.file, f"its {inner} channels are no multiple of its {groups} groups")
        rank, state_size = keys.count("ssm.time_step_rank"), keys.count("ssm.state_size")
        return cls(inner, groups, rank, state_size, keys.count("ssm.conv_kernel", least=2))


class Mamba:
    def __init__(self, p: Parameters, width: int, own: MambaSettings) -> None:
        inner, group_size = own.inner, own.inner // own.groups
        suffixes = [f".{group}" for group in range(own.groups)] if own.groups > 1 else [""]
        self.settings, self.widths = own, (own.rank, own.state_size, own.state_size)  # of dt, b and c

        self.project = Linear(p, "ssm_in", 2 * inner, width)
        self.conv = ShortConv(p, "ssm_conv1d", inner, own.taps, silu=True)
        self.select = [Linear(p, f"ssm_x{suffix}", sum(self.widths), group_size) for suffix in suffixes]
        self.dt = [Linear(p, f"ssm_dt{suffix}", group_size, own.rank, biased=False) for suffix in suffixes]
        self.dt_bias = p.vector("ssm_dt.bias", inner)
        self.a, self.d = p.vector("ssm_a", inner, own.state_size), p.vector("ssm_d", inner)
        self.states = p.states("scan_state", inner, own.state_size)
        self.out = Linear(p, "ssm_out", width, inner)

    def __call__(self, x: Tensor, batch: ops.Batch) -> Tensor:
        own = self.settings
        u, gate = self.project(x).split(own.inner, own.inner)
        u = self.conv(u, batch)
        grouped = u.reshape(batch.rows, own.groups, -1)
        selected, dt = Tensor.empty((batch.rows, own.groups, sum(self.widths))), Tensor.empty(grouped.shape)
        low_rank_dt, b, c = selected.split(*self.widths)
        for group, select in enumerate(self.select):
            select(grouped[:, group], selected[:, group])
        for group, widen in enumerate(self.dt):
            widen(low_rank_dt[:, group], dt[:, group])
        dt = dt.reshape(*u.shape)
        y = ops.selective_scan(self.states, batch, u, dt=dt, dt_bias=self.dt_bias, a=self.a, b=b, c=c, d=self.d)
        return self.out(ops.silu_mul(gate, y))


def build(p: Parameters) -> Decoder:
    s, own = DecoderSettings.read(p.keys), MambaSettings.read(p.keys)
    return Decoder(p, s, lambda p: Branch(p, s, Mamba(p, s.width, own)))
