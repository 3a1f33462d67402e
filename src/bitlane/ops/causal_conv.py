"""causal_conv: a short convolution over time, each channel by itself."""

from dataclasses import dataclass

from numpy.lib.stride_tricks import sliding_window_view

from bitlane.ops.functions import silu
from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Array, Tensor


@dataclass(eq=False, kw_only=True)
class Convolution(Node):
    out: Tensor  # (tokens, channels)
    taps: Tensor  # (channels, width)
    bias: Tensor | None  # (channels,)
    silu: bool

    def convolved(self, host: Host, window: Array) -> Array:
        taps = host(self.taps)
        sums = (sliding_window_view(window, taps.shape[1], axis=1) * taps[:, None]).sum(-1).T
        if self.bias:
            sums += host(self.bias)
        return silu(sums) if self.silu else sums


@dataclass(eq=False, kw_only=True)
class CausalConv(Convolution):
    NAME = "causal_conv"

    window: Tensor  # (channels, width - 1 + tokens)

    def define(self, host: Host) -> None:
        host(self.out)[...] = self.convolved(host, host(self.window))


def causal_conv(window: Tensor, taps: Tensor, bias: Tensor | None = None, *, silu: bool) -> Tensor:
    channels, width = taps.shape
    out = Tensor.empty((window.shape[1] - width + 1, channels))
    emit(CausalConv(out=out, window=window, taps=taps, bias=bias, silu=silu))
    return out
