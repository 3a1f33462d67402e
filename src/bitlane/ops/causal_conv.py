"""causal_conv: a short convolution over time, each channel by itself."""

from dataclasses import dataclass

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from bitlane.ops.batch import Batch, Span
from bitlane.ops.functions import silu
from bitlane.ops.node import Host, Recurrence, emit
from bitlane.tensor import Array, Tensor


@dataclass(eq=False, kw_only=True)
class Convolution(Recurrence):
    """A state is (channels, width - 1): the latest inputs, oldest first."""

    out: Tensor  # (rows, channels)
    taps: Tensor  # (channels, width)
    bias: Tensor | None  # (channels,)
    silu: bool

    def convolved(self, host: Host, span: Span, history: Array, x: Array) -> Array:
        """A span's results. Its states are written too."""
        window, taps = np.concatenate([history, x.T], axis=1), host(self.taps)
        for rows, slot in (*span.checkpoints, (span.length, span.target)):
            host(self.states)[slot] = window[:, rows : rows + history.shape[1]]
        sums = (sliding_window_view(window, taps.shape[1], axis=1) * taps[:, None]).sum(-1).T
        if self.bias:
            sums += host(self.bias)
        return silu(sums) if self.silu else sums


@dataclass(eq=False, kw_only=True)
class CausalConv(Convolution):
    NAME = "causal_conv"

    window: Tensor  # (channels, spans * (width - 1) + rows): the state before each span, and then the inputs

    @property
    def histories(self) -> Tensor:
        """(spans, channels, width - 1)"""
        (channels, width), spans = self.taps.shape, self.batch.spans
        return self.window[:, : spans * (width - 1)].reshape(channels, spans, width - 1).transpose(1, 0, 2)

    @property
    def x(self) -> Tensor:
        return self.window[:, -self.batch.rows :].T

    def define(self, host: Host) -> None:
        for index, (rows, span) in enumerate(self.batch.decode(host(self.batch.words))):
            host(self.out)[rows] = self.convolved(host, span, host(self.histories)[index], host(self.x)[rows])


def causal_conv(
    states: Tensor, window: Tensor, batch: Batch, taps: Tensor, bias: Tensor | None = None, *, silu: bool
) -> Tensor:
    out = Tensor.empty((batch.rows, taps.shape[0]))
    emit(CausalConv(states=states, batch=batch, out=out, window=window, taps=taps, bias=bias, silu=silu))
    return out
