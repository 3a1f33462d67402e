"""Quantized weights on a device."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import ClassVar

from bitlane.quants.formats import BlockFormat, Family
from bitlane.tensor import Array, Buffer, Shape, Tensor


@dataclass(slots=True, unsafe_hash=True)
class Packed:
    """Matrices of one block format. Only the device that packed them knows their layout, so there are no views."""

    buffer: Buffer
    format: BlockFormat
    shape: Shape  # (rows, k) or (experts, rows, k), in weights
    # Set if the device keeps them in a wider, faster layout, which cannot be unpacked. It reads their blocks again.
    widened_from: Callable[[], Array] | None = field(default=None, compare=False)
    offset: ClassVar[int] = 0

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def blocks_shape(self) -> Shape:
        """Of the uint8 array that holds these weights as GGUF blocks."""
        return (*self.shape[:-1], self.format.row_bytes(self.shape[-1]))

    @property
    def nbytes(self) -> int:
        """As GGUF blocks; the buffer may be a little larger."""
        return math.prod(self.blocks_shape)

    def __repr__(self) -> str:
        return f"{'widened ' * bool(self.widened_from)}{self.format}{list(self.shape)}"


def is_quantized(weight: Packed | Tensor) -> bool:
    """Whether it decodes to integer levels and scales. The others, float8 among them, are multiplied as floats."""
    return isinstance(weight, Packed) and weight.format.family is not Family.FLOAT
