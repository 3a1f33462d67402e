"""The tensor: a typed, strided view of a buffer. Making one moves no data."""

from __future__ import annotations

import ctypes
import math
from dataclasses import dataclass
from types import EllipsisType

import numpy as np

from bitlane.errors import BitlaneError
from bitlane.tensor import layout
from bitlane.tensor.buffer import Buffer
from bitlane.tensor.dtypes import F32, Array, DType
from bitlane.tensor.layout import Shape

Index = int | slice | EllipsisType | None


@dataclass(slots=True, unsafe_hash=True)
class Tensor:
    buffer: Buffer
    dtype: DType
    shape: Shape
    strides: Shape  # in bytes
    offset: int = 0  # of the first element, in bytes

    @staticmethod
    def empty(shape: Shape, dtype: DType = F32) -> Tensor:
        """A dense transient."""
        return Tensor.dense(Buffer(math.prod(shape) * dtype.itemsize), shape, dtype)

    @staticmethod
    def dense(buffer: Buffer, shape: Shape, dtype: DType) -> Tensor:
        return Tensor(buffer, dtype, shape, layout.dense_strides(shape, dtype.itemsize))

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def span(self) -> tuple[int, int]:
        """The bytes of the buffer that this view reaches, [low, high)."""
        low, high = layout.byte_span(self.shape, self.strides, self.itemsize)
        return self.offset + low, self.offset + high

    @property
    def is_dense(self) -> bool:
        return layout.is_dense(self.shape, self.strides, self.itemsize)

    @property
    def has_dense_rows(self) -> bool:
        return not self.shape or self.shape[-1] == 1 or self.strides[-1] == self.itemsize

    @property
    def row_alignment(self) -> int:
        """The greatest power of two that divides the address of every row."""
        return math.gcd(self.buffer.alignment, self.offset, layout.row_pitch(self.shape, self.strides))

    def step(self, axis: int) -> int:
        """An axis's stride in elements."""
        return self.strides[axis] // self.itemsize

    def restrided(self, shape: Shape, strides: Shape, shift: int = 0) -> Tensor:
        return Tensor(self.buffer, self.dtype, shape, strides, self.offset + shift)

    def transpose(self, *axes: int) -> Tensor:
        return self.restrided(tuple(self.shape[a] for a in axes), tuple(self.strides[a] for a in axes))

    @property
    def T(self) -> Tensor:
        return self.restrided(self.shape[::-1], self.strides[::-1])

    def try_reshape(self, *shape: int) -> Tensor | None:
        """The same elements in another shape, or None if that takes a copy. One axis may be -1."""
        if -1 in shape:
            others = -math.prod(shape)
            inferred = self.size // others if others else 1  # beside an empty axis, any length would do
            shape = tuple(inferred if size == -1 else size for size in shape)
        if math.prod(shape) != self.size:
            raise BitlaneError(f"cannot reshape {self.shape} to {shape}: the element counts differ")
        strides = layout.reshaped_strides(self.shape, self.strides, shape, self.itemsize)
        return None if strides is None else self.restrided(shape, strides)

    def reshape(self, *shape: int) -> Tensor:
        view = self.try_reshape(*shape)
        assert view is not None, f"{self} cannot be viewed as {shape}"
        return view

    def broadcast_to(self, shape: Shape) -> Tensor:
        padded = self[(None,) * (len(shape) - self.ndim)]
        axes = list(zip(padded.shape, padded.strides, shape, strict=True))
        if any(size not in (1, wanted) for size, _, wanted in axes):
            raise BitlaneError(f"cannot broadcast {self.shape} to {shape}")
        return self.restrided(shape, tuple(stride if size == wanted else 0 for size, stride, wanted in axes))

    def __getitem__(self, index: Index | tuple[Index, ...]) -> Tensor:
        """NumPy's basic indexing."""
        items = index if isinstance(index, tuple) else (index,)
        named = sum(isinstance(item, int | slice) for item in items)
        axes = list(zip(self.shape, self.strides, strict=True))
        kept: list[tuple[int, int]] = []
        shift = 0
        for item in items:
            if item is None:
                kept.append((1, 0))
            elif isinstance(item, EllipsisType):
                kept += [axes.pop(0) for _ in range(self.ndim - named)]
            else:
                size, stride = axes.pop(0)
                chosen = range(size)[item]
                if isinstance(chosen, range):
                    kept.append((len(chosen), stride * chosen.step))
                    chosen = chosen.start if chosen else 0
                shift += stride * chosen
        kept += axes
        return self.restrided(tuple(size for size, _ in kept), tuple(stride for _, stride in kept), shift)

    def split(self, *widths: int) -> list[Tensor]:
        """Neighbouring slices of the last axis."""
        starts = [sum(widths[:i]) for i in range(len(widths))]
        return [self[..., start : start + width] for start, width in zip(starts, widths, strict=True)]

    def at_host_address(self, buffer_address: int) -> Array:
        """This view as a NumPy array, given where its buffer lies. The array does not keep the memory alive."""
        memory = memoryview((ctypes.c_char * self.buffer.nbytes).from_address(buffer_address))
        return np.ndarray(self.shape, self.dtype, memory, self.offset if self.size else 0, self.strides)

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" + ("" if self.is_dense else f" strides {list(self.strides)}")
