"""selective_scan: the recurrence of Mamba (Gu and Dao, 2023) and of Mamba-2 (Dao and Gu, 2024)."""

from dataclasses import dataclass

import numpy as np

from bitlane.ops.batch import Batch, slots_after
from bitlane.ops.functions import silu, softplus
from bitlane.ops.node import Host, Recurrence, emit
from bitlane.tensor import Tensor


@dataclass(eq=False)
class SelectiveScan(Recurrence):
    """A state is (channels, state size). Heads and groups are even runs of the channels.

    In Mamba each channel is a head, with a rate for each state value. In Mamba-2 a head has one rate for all.
    """

    NAME = "selective_scan"

    out: Tensor  # (rows, channels)
    x: Tensor  # (rows, channels)
    dt: Tensor  # (rows, heads); the time step is softplus(dt + dt_bias)
    dt_bias: Tensor  # (heads,)
    a: Tensor  # the rates, negative: (channels, state size), or (heads,)
    b: Tensor  # (rows, groups, state size)
    c: Tensor  # (rows, groups, state size)
    d: Tensor  # (heads,)
    gate: Tensor | None = None  # the result is multiplied by its SiLU

    @property
    def by_heads(self) -> bool:
        return self.a.ndim == 1

    @property
    def head_size(self) -> int:
        return self.x.shape[1] // self.dt.shape[1]

    @property
    def group_size(self) -> int:
        return self.x.shape[1] // self.b.shape[1]

    def define(self, host: Host) -> None:
        x, states = host(self.x), host(self.states)
        steps = softplus(host(self.dt) + host(self.dt_bias)).repeat(self.head_size, 1)
        rates = host(self.a).reshape(self.d.size, -1).repeat(self.head_size, 0)
        for rows, span in self.batch.decode(host(self.batch.words)):
            state = states[span.source].copy()
            for done, t in enumerate(range(rows.start, rows.stop), 1):
                b, c = (host(each)[t].repeat(self.group_size, 0) for each in (self.b, self.c))
                state = state * np.exp(steps[t, :, None] * rates) + (steps[t] * x[t])[:, None] * b
                result = (state * c).sum(-1) + host(self.d).repeat(self.head_size) * x[t]
                host(self.out)[t] = result * (silu(host(self.gate)[t]) if self.gate else 1)
                states[slots_after(span, done)] = state


def selective_scan(
    states: Tensor,
    batch: Batch,
    x: Tensor,
    *,
    dt: Tensor,
    dt_bias: Tensor,
    a: Tensor,
    b: Tensor,
    c: Tensor,
    d: Tensor,
    gate: Tensor | None = None,
) -> Tensor:
    out = Tensor.empty(x.shape)
    emit(SelectiveScan(out, x, dt, dt_bias, a, b, c, d, gate, states=states, batch=batch))
    return out
