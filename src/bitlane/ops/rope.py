"""rope: rotary position embedding."""

from dataclasses import dataclass

import numpy as np

from bitlane.ops.batch import Batch
from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Array, Tensor


@dataclass(frozen=True)
class Temperature:
    """Sharpens far queries: each is multiplied by 1 + growth * ln(1 + position // period)."""

    growth: float = 0.0
    period: int = 1

    @property
    def argument(self) -> tuple[float, int]:
        return float(self.growth), self.period


def rotated(
    x: Array, frequencies: Array, position: int, adjacent: bool, magnitude: float, temperature: Temperature | None
) -> Array:
    pairs = len(frequencies)
    # Models are trained with the angle rounded to float32.
    positions = np.arange(position, position + len(x), dtype=np.float32)[:, None, None]
    angles = positions * frequencies
    cosines, sines = magnitude * np.cos(angles), magnitude * np.sin(angles)
    first = slice(0, 2 * pairs, 2) if adjacent else slice(0, pairs)
    second = slice(1, 2 * pairs, 2) if adjacent else slice(pairs, 2 * pairs)
    out = x.copy()
    out[..., first] = x[..., first] * cosines - x[..., second] * sines
    out[..., second] = x[..., first] * sines + x[..., second] * cosines
    return out * (1 + temperature.growth * np.log1p(positions // temperature.period)) if temperature else out


@dataclass(eq=False)
class Rope(Node):
    NAME = "rope"

    out: Tensor
    x: Tensor  # (rows, heads, head size)
    frequencies: Tensor  # (pairs,); dimensions past 2 * pairs are left as they are
    batch: Batch
    adjacent: bool  # pair i is (2i, 2i + 1), not (i, i + pairs)
    magnitude: float = 1.0  # multiplies the pairs, for YaRN
    temperature: Temperature | None = None

    def define(self, host: Host) -> None:
        frequencies = host(self.frequencies)
        for rows, span in self.batch.decode(host(self.batch.words)):
            host(self.out)[rows] = rotated(
                host(self.x)[rows], frequencies, span.position, self.adjacent, self.magnitude, self.temperature
            )


def rope(
    x: Tensor,
    frequencies: Tensor,
    batch: Batch,
    *,
    adjacent: bool,
    magnitude: float = 1.0,
    temperature: Temperature | None = None,
) -> Tensor:
    out = Tensor.empty(x.shape)
    emit(Rope(out, x, frequencies, batch, adjacent, magnitude, temperature))
    return out
