"""The small parts that several architectures share."""

from collections.abc import Callable

from bitlane import ops
from bitlane.models.parameters import Parameters
from bitlane.tensor import Tensor

# From (tokens, width), and the position of the first token, to (tokens, width).
Layer = Callable[[Tensor, Tensor], Tensor]


class Linear:
    def __init__(self, p: Parameters, name: str, rows: int, k: int) -> None:
        self.weight = p.matrix(f"{name}.weight", rows, k)
        self.scale = p.vector(f"{name}.scale", 1) if p.has(f"{name}.scale") else None  # NVFP4 files have one
        self.bias = p.vector(f"{name}.bias", rows) if p.has(f"{name}.bias") else None

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if not (self.scale or self.bias):
            return ops.mul_mat(self.weight, x, out)
        y = ops.mul_mat(self.weight, x)
        y = ops.mul(y, self.scale) if self.scale else y
        y = ops.add(y, self.bias) if self.bias else y
        return ops.copy(y, out) if out else y


class Norm:
    def __init__(self, p: Parameters, name: str, size: int | None = None) -> None:
        self.weight = p.vector(f"{name}.weight", size or p.width)
        self.eps = p.real("attention.layer_norm_rms_epsilon")

    def __call__(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps)


class FeedForward:
    """SwiGLU."""

    def __init__(self, p: Parameters, suffix: str = "", length_key: str = "feed_forward_length") -> None:
        hidden = p.count(length_key, p.rows(f"ffn_gate{suffix}.weight"))
        self.gate = Linear(p, f"ffn_gate{suffix}", hidden, p.width)
        self.up = Linear(p, f"ffn_up{suffix}", hidden, p.width)
        self.down = Linear(p, f"ffn_down{suffix}", p.width, hidden)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(ops.silu_mul(self.gate(x), self.up(x)))


class Block:
    """The usual layer: mix across tokens, then within each, and add both to the residual stream."""

    def __init__(
        self, p: Parameters, mixer: Layer, feed_forward: Callable[[Tensor], Tensor], second_norm: str = "ffn_norm"
    ) -> None:
        self.mixer_norm, self.mixer = Norm(p, "attn_norm"), mixer
        self.feed_forward_norm, self.feed_forward = Norm(p, second_norm), feed_forward

    def __call__(self, x: Tensor, position: Tensor) -> Tensor:
        x = ops.add(x, self.mixer(self.mixer_norm(x), position))
        return ops.add(x, self.feed_forward(self.feed_forward_norm(x)))


class ShortConv:
    """A causal convolution whose state is the last inputs of the batch before."""

    def __init__(self, p: Parameters, name: str, channels: int, width: int, *, silu: bool) -> None:
        self.taps = p.vector(f"{name}.weight", channels, width)
        self.bias = p.vector(f"{name}.bias", channels) if p.has(f"{name}.bias") else None
        self.state = p.state("conv_state", channels, width - 1)
        self.silu = silu

    def __call__(self, x: Tensor) -> Tensor:
        window = ops.concat([self.state, x.T], axis=1)
        out = ops.causal_conv(window, self.taps, self.bias, silu=self.silu)
        ops.copy(window[:, x.shape[0] :], self.state)
        return out
