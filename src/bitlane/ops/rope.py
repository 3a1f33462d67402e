"""rope: rotary position embedding."""

from dataclasses import dataclass

import numpy as np

from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Array, Tensor


def rotated(x: Array, frequencies: Array, position: int, adjacent: bool, magnitude: float = 1.0) -> Array:
    pairs = len(frequencies)
    # Models are trained with the angle rounded to float32.
    angles = np.arange(position, position + len(x), dtype=np.float32)[:, None, None] * frequencies
    first = slice(0, 2 * pairs, 2) if adjacent else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if adjacent else slice(pairs, 2 * pairs)
    cos, sin = magnitude * np.cos(angles), magnitude * np.sin(angles)
    out = x.copy()
    out[..., first] = x[..., first] * cos - x[..., second] * sin
    out[..., second] = x[..., first] * sin + x[..., second] * cos
    return out


@dataclass(eq=False)
class Rope(Node):
    NAME = "rope"

    out: Tensor
    x: Tensor  # (tokens, heads, head size)
    frequencies: Tensor  # (pairs,); dimensions past 2 * pairs are left as they are
    position: Tensor  # int32 (1,), of the first token
    adjacent: bool  # pair i is (2i, 2i + 1), not (i, i + pairs)
    magnitude: float = 1.0  # multiplies cos and sin

    def define(self, host: Host) -> None:
        x, position = host(self.x), host(self.position)[0]
        host(self.out)[...] = rotated(x, host(self.frequencies), position, self.adjacent, self.magnitude)


def rope(x: Tensor, frequencies: Tensor, position: Tensor, *, adjacent: bool, magnitude: float = 1.0) -> Tensor:
    out = Tensor.empty(x.shape)
    emit(Rope(out, x, frequencies, position, adjacent, magnitude))
    return out
