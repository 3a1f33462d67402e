"""Qwen3.5 with a mixture of experts, and one expert that all tokens share, in place of each feed-forward net."""

from dataclasses import dataclass
from typing import Self

from bitlane import ops
from bitlane.models import qwen35
from bitlane.models.decoder import Decoder
from bitlane.models.keys import Keys
from bitlane.models.layers import Block, FeedForward, Linear
from bitlane.models.lora import LowRank
from bitlane.models.parameters import Parameters
from bitlane.models.settings import DecoderSettings
from bitlane.tensor import Tensor

SOFTMAX_GATING = 1


@dataclass(frozen=True)
class ExpertSettings:
    count: int
    used: int  # by a token
    hidden: int
    shared_hidden: int

    @classmethod
    def read(cls, keys: Keys) -> Self:
        keys.require("expert_gating_func", SOFTMAX_GATING)
        keys.require("expert_weights_scale", 0, 1)
        keys.require("expert_group_count", 0, 1)
        keys.require("expert_weights_norm", True)
        keys.require("norm_top_k_prob", True)  # Ollama's name for the same
        count = keys.count("expert_count")
        used = keys.count("expert_used_count", most=count)
        return cls(count, used, keys.columns("ffn_down_exps.weight"), keys.rows("ffn_gate_shexp.weight"))


@dataclass(frozen=True)
class Settings:
    decoder: DecoderSettings
    mixers: tuple[qwen35.MixerSettings, ...]  # for each layer
    experts: tuple[ExpertSettings, ...]

    @classmethod
    def read(cls, keys: Keys) -> Self:
        decoder = DecoderSettings.read(keys)
        return cls(decoder, decoder.each_layer(keys, qwen35.read_mixer), decoder.each_layer(keys, ExpertSettings.read))


class Experts:
    """A matrix for each expert, and in NVFP4 and FP8 files a scale for each."""

    def __init__(self, p: Parameters, name: str, count: int, rows: int, k: int) -> None:
        self.weight = p.matrix(f"{name}.weight", count, rows, k)
        self.scales = p.optional(f"{name}.scale", count, 1)
        self.adapted = LowRank.of(p, name, self.weight)

    def __call__(self, x: Tensor, ids: Tensor) -> Tensor:
        """A row for each of the ids."""
        y = ops.mul_mat_indexed(self.weight, x, ids).reshape(ids.size, -1)
        y = ops.mul(y, ops.get_rows(self.scales, ids.reshape(-1))) if self.scales else y
        return self.adapted.after_experts(y, x, ids) if self.adapted else y


class MixtureOfExperts:
    def __init__(self, p: Parameters, width: int, own: ExpertSettings) -> None:
        self.used, self.hidden = own.used, own.hidden
        self.router = Linear(p, "ffn_gate_inp", own.count, width)
        # The halves of a stack of experts are not runs of rows, so this form cannot be cut up without a copy.
        if p.has("ffn_gate_up_exps.weight"):
            self.gate_and_up = [Experts(p, "ffn_gate_up_exps", own.count, 2 * own.hidden, width)]
        else:
            self.gate_and_up = [Experts(p, f"ffn_{half}_exps", own.count, own.hidden, width) for half in ("gate", "up")]
        self.down = Experts(p, "ffn_down_exps", own.count, width, own.hidden)
        self.shared = FeedForward(p, width, own.shared_hidden, "_shexp")
        self.shared_gate = Linear(p, "ffn_gate_inp_shexp", 1, width)

    def __call__(self, x: Tensor) -> Tensor:
        ids, shares = ops.route(self.router(x), self.used)
        shared, shared_gate = self.shared(x), self.shared_gate(x)
        rows = [experts(x, ids) for experts in self.gate_and_up]
        hidden = ops.silu_mul(rows[0][:, : self.hidden], rows[-1][:, -self.hidden :])
        routed = self.down(hidden.reshape(*ids.shape, -1), ids).reshape(*ids.shape, -1)
        return ops.mix_experts(routed, shares, shared, shared_gate)


def layer(p: Parameters, s: Settings) -> Block:
    return qwen35.block(p, s.decoder, s.mixers[p.layer], MixtureOfExperts(p, s.decoder.width, s.experts[p.layer]))


def build(p: Parameters) -> Decoder:
    s = Settings.read(p.keys)
    return Decoder(p, s.decoder, lambda p: layer(p, s))
