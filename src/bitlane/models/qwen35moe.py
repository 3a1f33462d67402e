"""Qwen3.5 with a mixture of experts, and one expert that all tokens share, in place of each feed-forward net."""

from bitlane import ops
from bitlane.models import qwen35
from bitlane.models.decoder import Decoder
from bitlane.models.layers import FeedForward, Linear
from bitlane.models.parameters import Parameters
from bitlane.tensor import Tensor

SOFTMAX_GATING = 1


class MixtureOfExperts:
    def __init__(self, p: Parameters) -> None:
        experts = p.count("expert_count")
        self.used = p.count("expert_used_count", most=experts)
        self.hidden = hidden = p.count("expert_feed_forward_length", p.stored("ffn_down_exps.weight").shape[-1])
        if p.has("ffn_down_exps.scale"):
            raise p.unsupported("a scale for each expert")

        self.router = Linear(p, "ffn_gate_inp", experts, p.width)
        if p.has("ffn_gate_up_exps.weight"):
            self.gate_and_up = [p.matrix("ffn_gate_up_exps.weight", experts, 2 * hidden, p.width)]
        else:
            self.gate_and_up = [
                p.matrix(f"ffn_{half}_exps.weight", experts, hidden, p.width) for half in ("gate", "up")
            ]
        self.down = p.matrix("ffn_down_exps.weight", experts, p.width, hidden)
        self.shared = FeedForward(p, "_shexp", "expert_shared_feed_forward_length")
        self.shared_gate = Linear(p, "ffn_gate_inp_shexp", 1, p.width)

    def __call__(self, x: Tensor) -> Tensor:
        ids, shares = ops.route(self.router(x), self.used)
        shared, shared_gate = self.shared(x), self.shared_gate(x)
        products = [ops.mul_mat_indexed(weight, x, ids) for weight in self.gate_and_up]
        rows = [product.reshape(ids.size, -1) for product in products]
        hidden = ops.silu_mul(rows[0][:, : self.hidden], rows[-1][:, -self.hidden :])
        routed = ops.mul_mat_indexed(self.down, hidden.reshape(*ids.shape, -1), ids)
        return ops.mix_experts(routed, shares, shared, shared_gate)


def build(p: Parameters) -> Decoder:
    p.require("expert_gating_func", SOFTMAX_GATING)
    p.require("expert_weights_scale", 0, 1)
    return Decoder(p, lambda p: qwen35.layer(p, MixtureOfExperts))
