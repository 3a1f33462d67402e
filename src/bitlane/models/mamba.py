"""Mamba (Gu and Dao, 2023): a selective state space in every layer, and no attention."""

from dataclasses import dataclass
from typing import Self

from bitlane import ops
from bitlane.models.decoder import Decoder
from bitlane.models.keys import Keys
from bitlane.models.layers import Linear, Norm, ShortConv
from bitlane.models.lora import LowRank
from bitlane.models.parameters import Parameters
from bitlane.models.settings import DecoderSettings
from bitlane.tensor import Tensor


@dataclass(frozen=True)
class Settings:
    decoder: DecoderSettings
    inner: int  # channels
    rank: int  # of the time step's projection
    state_size: int
    taps: int

    @classmethod
    def read(cls, keys: Keys) -> Self:
        keys.require("ssm.dt_b_c_rms", False)
        return cls(
            decoder=DecoderSettings.read(keys),
            inner=keys.count("ssm.inner_size"),
            rank=keys.count("ssm.time_step_rank"),
            state_size=keys.count("ssm.state_size"),
            taps=keys.count("ssm.conv_kernel", least=2),
        )


class Layer:
    def __init__(self, p: Parameters, s: Settings) -> None:
        width, inner = s.decoder.width, s.inner
        self.inner, self.rank, self.state_size = inner, s.rank, s.state_size

        self.norm = Norm(p, "attn_norm", width, s.decoder.eps)
        self.project = Linear(p, "ssm_in", 2 * inner, width)
        self.conv = ShortConv(p, "ssm_conv1d", inner, s.taps, silu=True)
        self.select = Linear(p, "ssm_x", self.rank + 2 * self.state_size, inner)
        self.dt, self.dt_bias = p.matrix("ssm_dt.weight", inner, self.rank), p.vector("ssm_dt.bias", inner)
        self.dt_adapted = LowRank.of(p, "ssm_dt", self.dt)
        self.a, self.d = p.vector("ssm_a", inner, self.state_size), p.vector("ssm_d", inner)
        self.states = p.states("scan_state", inner, self.state_size)
        self.out = Linear(p, "ssm_out", width, inner)

    def __call__(self, x: Tensor, batch: ops.Batch) -> Tensor:
        u, gate = self.project(self.norm(x)).split(self.inner, self.inner)
        u = self.conv(u, batch)
        low_rank_dt, b, c = self.select(u).split(self.rank, self.state_size, self.state_size)
        dt = ops.mul_mat(self.dt, low_rank_dt)
        dt = self.dt_adapted.after_product(dt, low_rank_dt) if self.dt_adapted else dt
        y = ops.selective_scan(self.states, batch, u, dt=dt, dt_bias=self.dt_bias, a=self.a, b=b, c=c, d=self.d)
        return ops.add(x, self.out(ops.silu_mul(gate, y)))


def build(p: Parameters) -> Decoder:
    s = Settings.read(p.keys)
    return Decoder(p, s.decoder, lambda p: Layer(p, s))
