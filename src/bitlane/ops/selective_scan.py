"""selective_scan: the recurrence of Mamba (Gu and Dao, 2023)."""

from dataclasses import dataclass

import numpy as np

from bitlane.ops.functions import softplus
from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Tensor


@dataclass(eq=False)
class SelectiveScan(Node):
    NAME = "selective_scan"
    UPDATES = ("state",)

    out: Tensor  # (tokens, channels)
    state: Tensor  # (channels, state size)
    x: Tensor  # (tokens, channels)
    dt: Tensor  # (tokens, channels); the time step is softplus(dt + dt_bias)
    dt_bias: Tensor  # (channels,)
    a: Tensor  # (channels, state size), negative
    b: Tensor  # (tokens, state size)
    c: Tensor  # (tokens, state size)
    d: Tensor  # (channels,)

    def define(self, host: Host) -> None:
        x, state = host(self.x), host(self.state)
        steps = softplus(host(self.dt) + host(self.dt_bias))
        for t, step in enumerate(steps):
            state *= np.exp(step[:, None] * host(self.a))
            state += np.outer(step * x[t], host(self.b)[t])
            host(self.out)[t] = state @ host(self.c)[t] + host(self.d) * x[t]


def selective_scan(
    state: Tensor, x: Tensor, *, dt: Tensor, dt_bias: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor
) -> Tensor:
    out = Tensor.empty(x.shape)
    emit(SelectiveScan(out, state, x, dt, dt_bias, a, b, c, d))
    return out
