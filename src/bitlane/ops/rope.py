"""rope: rotary position embedding."""

from dataclasses import dataclass

import numpy as np

from bitlane.ops.batch import Batch
from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Array, Tensor


def rotated(x: Array, frequencies: Array, position: int, adjacent: bool, magnitude: float) -> Array:
    pairs = len(frequencies)
    # Models are trained with the angle rounded to float32.
    angles = np.arange(position, position + len(x), dtype=np.float32)[:, None, None] * frequencies
    cosines, sines = magnitude * np.cos(angles), magnitude * np.sin(angles)
    first = slice(0, 2 * pairs, 2) if adjacent else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if adjacent else slice(pairs, 2 * pairs)
    out = x.copy()
    out[..., first] = x[..., first] * cosines - x[..., second] * sines
    out[..., second] = x[..., first] * sines + x[..., second] * cosines
    return out


@dataclass(eq=False)
class Rope(Node):
    NAME = "rope"

    out: Tensor
    x: Tensor  # (rows, heads, head size)
    frequencies: Tensor  # (pairs,); dimensions past 2 * pairs are left as they are
    batch: Batch
    adjacent: bool  # pair i is (2i, 2i + 1), not (i, i + pairs)
    magnitude: float = 1.0  # multiplies the pairs, for YaRN

    def define(self, host: Host) -> None:
        frequencies = host(self.frequencies)
        for rows, span in self.batch.decode(host(self.batch.words)):
            host(self.out)[rows] = rotated(
                host(self.x)[rows], frequencies, span.position, self.adjacent, self.magnitude
            )


def rope(x: Tensor, frequencies: Tensor, batch: Batch, *, adjacent: bool, magnitude: float = 1.0) -> Tensor:
    out = Tensor.empty(x.shape)
    emit(Rope(out, x, frequencies, batch, adjacent, magnitude))
    return out
