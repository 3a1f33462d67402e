"""selective_scan: the recurrence of Mamba (Gu and Dao, 2023)."""

from dataclasses import dataclass

import numpy as np

from bitlane.ops.batch import Batch, slots_after
from bitlane.ops.functions import softplus
from bitlane.ops.node import Host, Recurrence, emit
from bitlane.tensor import Tensor


@dataclass(eq=False)
class SelectiveScan(Recurrence):
    """A state is (channels, state size)."""

    NAME = "selective_scan"

    out: Tensor  # (rows, channels)
    x: Tensor  # (rows, channels)
    dt: Tensor  # (rows, channels); the time step is softplus(dt + dt_bias)
    dt_bias: Tensor  # (channels,)
    a: Tensor  # (channels, state size), negative
    b: Tensor  # (rows, state size)
    c: Tensor  # (rows, state size)
    d: Tensor  # (channels,)

    def define(self, host: Host) -> None:
        x, states = host(self.x), host(self.states)
        steps = softplus(host(self.dt) + host(self.dt_bias))
        for rows, span in self.batch.decode(host(self.batch.words)):
            state = states[span.source].copy()
            for done, t in enumerate(range(rows.start, rows.stop), 1):
                state *= np.exp(steps[t, :, None] * host(self.a))
                state += np.outer(steps[t] * x[t], host(self.b)[t])
                host(self.out)[t] = state @ host(self.c)[t] + host(self.d) * x[t]
                states[slots_after(span, done)] = state


def selective_scan(
    states: Tensor, batch: Batch, x: Tensor, *, dt: Tensor, dt_bias: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor
) -> Tensor:
    out = Tensor.empty(x.shape)
    emit(SelectiveScan(out, x, dt, dt_bias, a, b, c, d, states=states, batch=batch))
    return out
