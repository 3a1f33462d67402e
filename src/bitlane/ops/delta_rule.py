"""delta_rule: the recurrence of a gated delta net (Yang, Kautz and Hatamizadeh, 2024)."""

from dataclasses import dataclass

import numpy as np

from bitlane.ops.functions import sigmoid, softplus
from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Array, Tensor


@dataclass(eq=False)
class DeltaRule(Node):
    NAME = "delta_rule"
    UPDATES = ("state",)

    out: Tensor  # (tokens, value heads, head size)
    state: Tensor  # (value heads, head size of keys, head size of values)
    q: Tensor  # (tokens, key heads, head size); value head h uses key head h % key heads
    k: Tensor
    v: Tensor  # (tokens, value heads, head size)
    alpha: Tensor  # (tokens, value heads); the state decays by exp(rate * softplus(alpha + alpha_bias))
    beta: Tensor  # (tokens, value heads); its sigmoid is the strength of the write
    rate: Tensor  # (value heads,), negative
    alpha_bias: Tensor  # (value heads,)
    eps: float  # q and k are divided by sqrt(their sum of squares + eps)

    def define(self, host: Host) -> None:
        def unit_per_value_head(x: Array) -> Array:
            units = x / np.sqrt(np.square(x).sum(-1, keepdims=True) + self.eps)
            return np.tile(units, (1, self.v.shape[1] // x.shape[1], 1))

        q = unit_per_value_head(host(self.q)) * self.q.shape[-1] ** -0.5
        k, v, state = unit_per_value_head(host(self.k)), host(self.v), host(self.state)
        decay = np.exp(host(self.rate) * softplus(host(self.alpha) + host(self.alpha_bias)))
        strength = sigmoid(host(self.beta))
        for t in range(len(v)):
            state *= decay[t, :, None, None]
            error = v[t] - np.einsum("hk,hkv->hv", k[t], state)
            state += np.einsum("hk,hv->hkv", k[t], strength[t, :, None] * error)
            host(self.out)[t] = np.einsum("hk,hkv->hv", q[t], state)


def delta_rule(
    state: Tensor,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    alpha: Tensor,
    beta: Tensor,
    rate: Tensor,
    alpha_bias: Tensor,
    eps: float = 1e-6,
) -> Tensor:
    out = Tensor.empty(v.shape)
    emit(DeltaRule(out, state, q, k, v, alpha, beta, rate, alpha_bias, eps))
    return out
