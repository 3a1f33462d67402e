"""The small parts that several architectures share."""

from collections.abc import Callable

from bitlane import ops
from bitlane.models.lora import LowRank
from bitlane.models.parameters import Parameters
from bitlane.models.settings import DecoderSettings
from bitlane.tensor import Tensor

# From (rows, width) to (rows, width).
Layer = Callable[[Tensor, ops.Batch], Tensor]
# From a gate and the values that it gates.
Activation = Callable[[Tensor, Tensor], Tensor]


class Linear:
    def __init__(
        self, p: Parameters, name: str, rows: int, k: int, *, tied_to: str | None = None, biased: bool = True
    ) -> None:
        """With no matrix of its own, it takes that of `tied_to`. Unless `biased`, any bias is left to the caller."""
        matrix = tied_to if tied_to and not p.has(f"{name}.weight") else name
        self.weight = p.matrix(f"{matrix}.weight", rows, k)
        self.scale = p.optional(f"{matrix}.scale", 1)  # NVFP4 and FP8 files have one
        self.adapted = LowRank.of(p, name, self.weight)
        self.bias = p.optional(f"{name}.bias", rows) if biased else None

    def __call__(self, x: Tensor, out: Tensor | None = None) -> Tensor:
        if not (self.scale or self.adapted or self.bias):
            return ops.mul_mat(self.weight, x, out)
        y = ops.mul_mat(self.weight, x)
        y = ops.mul(y, self.scale) if self.scale else y
        y = self.adapted.after_product(y, x) if self.adapted else y
        y = ops.add(y, self.bias) if self.bias else y
        return ops.copy(y, out) if out else y


class Norm:
    def __init__(self, p: Parameters, name: str, size: int, eps: float) -> None:
        self.weight, self.eps = p.vector(f"{name}.weight", size), eps

    def __call__(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.weight, self.eps)


class LayerNorm(Norm):
    def __init__(self, p: Parameters, name: str, size: int, eps: float) -> None:
        super().__init__(p, name, size, eps)
        self.bias = p.vector(f"{name}.bias", size)

    def __call__(self, x: Tensor) -> Tensor:
        return ops.layer_norm(x, self.weight, self.bias, self.eps)


class FeedForward:
    def __init__(
        self, p: Parameters, width: int, hidden: int, suffix: str = "", activation: Activation = ops.silu_mul
    ) -> None:
        self.activation = activation
        self.gate = Linear(p, f"ffn_gate{suffix}", hidden, width)
        self.up = Linear(p, f"ffn_up{suffix}", hidden, width)
        self.down = Linear(p, f"ffn_down{suffix}", width, hidden)

    def __call__(self, x: Tensor) -> Tensor:
        return self.down(self.activation(self.gate(x), self.up(x)))


class Block:
    """The usual layer: mix across tokens, then within each, and add both to the residual stream."""

    def __init__(
        self,
        p: Parameters,
        s: DecoderSettings,
        mixer: Layer,
        feed_forward: Callable[[Tensor], Tensor],
        second_norm: str = "ffn_norm",
    ) -> None:
        self.mixer_norm, self.mixer = Norm(p, "attn_norm", s.width, s.eps), mixer
        self.feed_forward_norm, self.feed_forward = Norm(p, second_norm, s.width, s.eps), feed_forward

    def __call__(self, x: Tensor, batch: ops.Batch) -> Tensor:
        x = ops.add(x, self.mixer(self.mixer_norm(x), batch))
        return ops.add(x, self.feed_forward(self.feed_forward_norm(x)))


class Branch:
    """A layer of one branch, which is added to the residual stream."""

    def __init__(self, p: Parameters, s: DecoderSettings, mixer: Layer) -> None:
        self.norm, self.mixer = Norm(p, "attn_norm", s.width, s.eps), mixer

    def __call__(self, x: Tensor, batch: ops.Batch) -> Tensor:
        return ops.add(x, self.mixer(self.norm(x), batch))


class ShortConv:
    """A causal convolution whose state is a sequence's latest inputs."""

    def __init__(self, p: Parameters, name: str, channels: int, width: int, *, silu: bool) -> None:
        self.taps = p.vector(f"{name}.weight", channels, width)
        self.bias = p.optional(f"{name}.bias", channels)
        self.states = p.states("conv_state", channels, width - 1)
        self.silu = silu

    def __call__(self, x: Tensor, batch: ops.Batch) -> Tensor:
        slots, channels, kept = self.states.shape
        before = ops.get_rows(self.states.reshape(slots, -1), batch.sources).reshape(-1, channels, kept)
        histories = ops.copy(before.transpose(1, 0, 2), Tensor.empty((channels, batch.spans * kept)))
        window = ops.concat([histories, x.T], axis=1)
        return ops.causal_conv(self.states, window, batch, self.taps, self.bias, silu=self.silu)
