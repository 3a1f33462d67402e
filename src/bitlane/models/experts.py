"""A mixture of experts: a router, and a feed-forward net for each expert that it may choose."""

from dataclasses import dataclass
from typing import Self

from bitlane import ops
from bitlane.models.keys import Keys
from bitlane.models.layers import Activation, Linear
from bitlane.models.lora import LowRank
from bitlane.models.parameters import Parameters
from bitlane.tensor import Tensor

# Values of expert_gating_func. A softmax over all, renormalized, is the same as one over the chosen.
SOFTMAX, SIGMOID, SOFTMAX_OF_CHOSEN = 1, 2, 3


@dataclass(frozen=True)
class ExpertSettings:
    count: int
    used: int  # by a token
    hidden: int
    sigmoids: bool = False  # see ops.Route for these three
    normalized: bool = True
    scale: float = 1.0
    trained_scales: bool = False  # of the down projections

    @classmethod
    def read(cls, keys: Keys) -> Self:
        keys.require("expert_gating_func", SOFTMAX, SOFTMAX_OF_CHOSEN)
        keys.require("expert_weights_scale", 0, 1)
        keys.require("expert_weights_norm", True)
        keys.require("norm_top_k_prob", True)  # Ollama's name for the same
        return cls(*_sizes(keys))

    @classmethod
    def read_sigmoids(cls, keys: Keys, *, normalized: bool) -> Self:
        """`normalized` holds unless the file says otherwise."""
        keys.require("expert_gating_func", SIGMOID)
        normalized = bool(keys.count("expert_weights_norm", normalized, least=0, most=1))
        return cls(*_sizes(keys), True, normalized, keys.real("expert_weights_scale", 0) or 1.0)


def _sizes(keys: Keys) -> tuple[int, int, int]:
    keys.require("expert_group_count", 0, 1)
    count = keys.count("expert_count")
    return count, keys.count("expert_used_count", most=count), keys.columns("ffn_down_exps.weight")


class Experts:
    """A matrix for each expert, and in some files a scale or a bias for each."""

    def __init__(
        self, p: Parameters, name: str, count: int, rows: int, k: int, *, trained_scales: bool = False
    ) -> None:
        """Scales belong to the stored weights, and so leave an adapter alone, unless they are `trained_scales`."""
        self.weight = p.matrix(f"{name}.weight", count, rows, k)
        self.scales = p.optional(f"{name}.scale", count, 1)
        self.adapted, self.trained_scales = LowRank.of(p, name, self.weight), trained_scales
        self.biases = p.optional(f"{name}.bias", count, rows)

    def __call__(self, x: Tensor, ids: Tensor) -> Tensor:
        """A row for each of the ids."""
        y = ops.mul_mat_indexed(self.weight, x, ids).reshape(ids.size, -1)
        scales = self.scales and ops.get_rows(self.scales, ids.reshape(-1))
        y = ops.mul(y, scales) if scales and not self.trained_scales else y
        y = self.adapted.after_experts(y, x, ids) if self.adapted else y
        y = ops.mul(y, scales) if scales and self.trained_scales else y
        return ops.add(y, ops.get_rows(self.biases, ids.reshape(-1))) if self.biases else y


class MixtureOfExperts:
    def __init__(
        self,
        p: Parameters,
        width: int,
        own: ExpertSettings,
        activation: Activation = ops.silu_mul,
        *,
        gated: bool = True,
    ) -> None:
        """Unless `gated`, the up projection is its own gate."""
        self.settings, self.activation = own, activation
        self.router = Linear(p, "ffn_gate_inp", own.count, width)
        self.choice_bias = p.optional("exp_probs_b.bias", own.count) if own.sigmoids else None
        # The halves of a stack of experts are not runs of rows, so this form cannot be cut up without a copy.
        if gated and p.has("ffn_gate_up_exps.weight"):
            self.gate_and_up = [Experts(p, "ffn_gate_up_exps", own.count, 2 * own.hidden, width)]
        else:
            halves = ("gate", "up") if gated else ("up",)
            self.gate_and_up = [Experts(p, f"ffn_{half}_exps", own.count, own.hidden, width) for half in halves]
        self.down = Experts(p, "ffn_down_exps", own.count, width, own.hidden, trained_scales=own.trained_scales)

    def __call__(self, x: Tensor) -> Tensor:
        ids, shares = self.route(x)
        return ops.mix_experts(self.routed(x, ids), shares)

    def route(self, x: Tensor) -> tuple[Tensor, Tensor]:
        """Each token's experts, and their shares."""
        own = self.settings
        return ops.route(
            self.router(x),
            own.used,
            sigmoids=own.sigmoids,
            normalized=own.normalized,
            scale=own.scale,
            choice_bias=self.choice_bias,
        )

    def routed(self, x: Tensor, ids: Tensor) -> Tensor:
        """What each of those experts gives."""
        rows, width = [experts(x, ids) for experts in self.gate_and_up], self.settings.hidden
        hidden = self.activation(rows[0][:, :width], rows[-1][:, -width:])
        return self.down(hidden.reshape(*ids.shape, -1), ids).reshape(*ids.shape, -1)
