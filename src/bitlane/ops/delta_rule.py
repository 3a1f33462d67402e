"""delta_rule: the recurrence of a gated delta net (Yang, Kautz and Hatamizadeh, 2024)."""

from dataclasses import dataclass

import numpy as np

from bitlane.ops.batch import Batch, slots_after
from bitlane.ops.functions import sigmoid, softplus
from bitlane.ops.node import Host, Recurrence, emit
from bitlane.tensor import Array, Tensor


@dataclass(eq=False)
class DeltaRule(Recurrence):
    """A state is (value heads, head size of keys, head size of values)."""

    NAME = "delta_rule"

    out: Tensor  # (rows, value heads, head size)
    q: Tensor  # (rows, key heads, head size); value head h uses key head h % key heads
    k: Tensor
    v: Tensor  # (rows, value heads, head size)
    alpha: Tensor  # (rows, value heads); the state decays by exp(rate * softplus(alpha + alpha_bias))
    beta: Tensor  # (rows, value heads); its sigmoid is the strength of the write
    rate: Tensor  # (value heads,), negative
    alpha_bias: Tensor  # (value heads,)
    eps: float  # q and k are divided by sqrt(their sum of squares + eps)

    def define(self, host: Host) -> None:
        def unit_per_value_head(x: Array) -> Array:
            units = x / np.sqrt(np.square(x).sum(-1, keepdims=True) + self.eps)
            return np.tile(units, (1, self.v.shape[1] // x.shape[1], 1))

        q = unit_per_value_head(host(self.q)) * self.q.shape[-1] ** -0.5
        k, v, states = unit_per_value_head(host(self.k)), host(self.v), host(self.states)
        decay = np.exp(host(self.rate) * softplus(host(self.alpha) + host(self.alpha_bias)))
        strength = sigmoid(host(self.beta))
        for rows, span in self.batch.decode(host(self.batch.words)):
            state = states[span.source].copy()
            for done, t in enumerate(range(rows.start, rows.stop), 1):
                state *= decay[t, :, None, None]
                error = v[t] - np.einsum("hk,hkv->hv", k[t], state)
                state += np.einsum("hk,hv->hkv", k[t], strength[t, :, None] * error)
                host(self.out)[t] = np.einsum("hk,hkv->hv", q[t], state)
                states[slots_after(span, done)] = state


def delta_rule(
    states: Tensor,
    batch: Batch,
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
    emit(DeltaRule(out, q, k, v, alpha, beta, rate, alpha_bias, eps, states=states, batch=batch))
    return out
