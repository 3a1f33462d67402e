"""QTensor: weights of any GGUF type on a device, still packed."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

import numpy as np

from bitlane import ops
from bitlane.backends import Device, open_device
from bitlane.eager.call import WeightKind
from bitlane.eager.libraries import LIBRARIES
from bitlane.errors import BitlaneError
from bitlane.graph import Arenas, Placer, Plan, Program
from bitlane.quants import BlockFormat, Packed, weight_type
from bitlane.tensor import F32, U8, Array, Role, Shape


class QTensor:
    """Immutable. Make one with `from_blocks`, or take it from `read_gguf`."""

    __module__ = "bitlane"  # so that a pickle holds public names only

    def __init__(
        self, blocks: Array, type: str, shape: Shape, device: Device, check: Callable[[], object] = bool
    ) -> None:
        """Private. `blocks` are packed only at their first use, and `check` raises if they have changed by then."""
        self._type, self._shape, self._device = type, shape, device
        self._unpacked: tuple[Array, Callable[[], object]] | None = blocks, check
        self._blocks_shape = blocks.shape

    @classmethod
    def from_blocks(cls, raw: Any, type: str, *, device: Any = "cpu") -> QTensor:
        """Pack GGUF blocks: uint8 (..., rows, bytes a row). For a float type, an array of that type will do."""
        type = getattr(type, "name", type)  # gguf's own enum
        if not isinstance(type, str):
            raise BitlaneError(f"type is {type!r:.40}; give a GGUF type's name, such as 'Q8_0'")
        kind, blocks = weight_type(type), LIBRARIES[raw.__class__].to_numpy(raw)
        if not blocks.ndim or blocks.dtype not in (U8, U8 if isinstance(kind, BlockFormat) else kind):
            raise BitlaneError(f"raw is {blocks.dtype} {blocks.shape}; give {type} blocks as uint8 (rows, bytes a row)")
        blocks = np.ascontiguousarray(blocks).view(U8)
        weights, unit = (kind.block_weights, kind.block_bytes) if isinstance(kind, BlockFormat) else (1, kind.itemsize)
        if blocks.shape[-1] % unit:
            raise BitlaneError(
                f"a row of {blocks.shape[-1]} bytes is not whole {type} blocks of {unit} bytes; check the type"
            )
        if not blocks.size:
            raise BitlaneError(f"raw has shape {blocks.shape}, and so no weights; give at least one block")
        tensor = cls(blocks, type, (*blocks.shape[:-1], blocks.shape[-1] // unit * weights), open_device(device))
        tensor._weight  # noqa: B018, to let go of the caller's array
        return tensor

    @property
    def type(self) -> str:
        """The GGUF type, such as "IQ3_S"."""
        return self._type

    @property
    def device(self) -> str:
        return self._device.name

    @property
    def shape(self) -> Shape:
        """In weights."""
        return self._shape

    @property
    def nbytes(self) -> int:
        """As GGUF blocks. A device's own layout takes at most 5% more, and pads the rows to whole tiles."""
        return math.prod(self._blocks_shape)

    def to(self, device: Any) -> QTensor:
        """These weights on another device."""
        if open_device(device) is self._device:
            return self
        blocks = self._blocks
        return QTensor.from_blocks(self.to_blocks() if blocks is None else blocks, self._type, device=device)

    def to_blocks(self) -> Array:
        """The GGUF blocks, as a new NumPy array."""
        if (blocks := self._blocks) is not None:
            return blocks.copy()
        return self._device.read_weight(self._weight).reshape(self._blocks_shape)

    def dequantize(self) -> Array:
        """The weights, as a new NumPy array of float32."""
        weight, device = self._weight, self._device
        out = device.zeros(weight.shape, F32, Role.PORT)
        with ops.trace() as nodes:
            ops.dequantize(weight, out) if isinstance(weight, Packed) else ops.copy(weight, out)
        program = Program(Plan(nodes, Placer([device])), Arenas())
        program.run()
        return device.download(out).reshape(self.shape)

    @property
    def _blocks(self) -> Array | None:
        """Until they are packed."""
        if (unpacked := self._unpacked) is None:
            return None
        blocks, check = unpacked
        check()
        return blocks

    @cached_property
    def _weight(self) -> ops.Operand:
        """A matrix, or a stack of them."""
        if (blocks := self._blocks) is None:  # another thread got here first
            return self._weight
        matrices = blocks.reshape(-1, *blocks.shape[-2:]) if blocks.ndim > 2 else np.atleast_2d(blocks)
        self._weight = self._device.load_weight(weight_type(self._type), matrices)
        self._device.synchronize()  # callers use streams of their own
        self._unpacked = None
        return self._weight

    @cached_property
    def _argument(self) -> tuple[int, WeightKind]:
        buffer = self._weight.buffer
        return buffer.address, WeightKind(self._device, weight_type(self._type), self.shape, buffer.nbytes)

    def __reduce__(self) -> tuple[Any, ...]:
        return partial(QTensor.from_blocks, device=self.device), (self.to_blocks(), self._type)

    def __array__(self, *args: object, **kwargs: object) -> Array:
        raise BitlaneError("a QTensor holds packed blocks; call dequantize() or to_blocks() for an array")

    def __getitem__(self, index: object) -> QTensor:
        raise BitlaneError("a QTensor has no views; slice to_blocks() by rows or whole blocks, and pack that")

    def __repr__(self) -> str:
        return f"QTensor({self._type}, shape={self.shape}, device={self.device!r})"
