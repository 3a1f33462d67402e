"""A file's tensors as an architecture asks for them, checked.

The tensors that it hands out have no memory yet. It notes what each needs, so that the engine can weigh a whole
model against its devices before it reads any weights.
"""

import math
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Self

import numpy as np

from bitlane.files.gguf_file import GgufFile, StoredTensor
from bitlane.models.keys import Keys, find_tensor, unsupported, unusable
from bitlane.ops import Operand, q8_cache
from bitlane.ops.batch import PAGE, pages_in_reach
from bitlane.quants import FLOAT_TYPES, FORMATS, BlockFormat, Packed, weight_type
from bitlane.tensor import F16, F32, U8, Array, Buffer, DType, Role, Shape, Tensor


class Use(Enum):
    MATRIX = auto()  # stays in the file's type
    EXPERTS = auto()  # a stack of such matrices
    TABLE = auto()  # such a matrix, of which a token reads one row
    VECTOR = auto()  # float32, whatever the file's type
    CACHE = auto()  # in pages
    WINDOW = auto()  # the cache of a layer with a sliding window, in pages of a pool of their own
    STATE = auto()  # recurrent, in slots


@dataclass(frozen=True)
class Need:
    operand: Operand
    use: Use
    layer: int
    source: StoredTensor | Array | Callable[[], Array] | None = None  # a function gives GGUF blocks
    reach: int = 0  # of a window: the pages that a token sees before its own

    @property
    def identity(self) -> int:
        """Equal for those that may share memory. Names will not do, as two models may have the same."""
        return id(self.operand.buffer if self.source is None else self.source)


@dataclass(frozen=True)
class Adapter:
    file: GgufFile
    scale: float
    used: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class Parameters:
    file: GgufFile
    pages: int = 1  # of a cache
    slots: int = 1  # for recurrent states
    window_pages: int = 1  # with none, layers with a sliding window have whole caches
    layer: int = 0  # whose device the tensors go to
    prefix: str = ""
    adapters: Sequence[Adapter] = ()
    q8_caches: Collection[str] = ()  # of "keys" and "values"
    needs: list[Need] = field(default_factory=list)
    used: set[str] = field(default_factory=set)  # the names of the tensors that were asked for

    @property
    def keys(self) -> Keys:
        return Keys(self.file)

    def of_layer(self, layer: int) -> Self:
        return replace(self, layer=layer, prefix=f"blk.{layer}.")

    def of_model(self) -> Self:
        """For the tensors that belong to no layer, on this layer's device."""
        return replace(self, prefix="")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.file.stored

    def stored(self, name: str, shape: Shape) -> StoredTensor:
        stored = find_tensor(self.file, self.prefix + name)
        # Converters differ on axes of one.
        if [n for n in stored.shape if n != 1] != [n for n in shape if n != 1]:
            raise unusable(self.file, f"the tensor {stored.name} has shape {stored.shape}, not {shape}")
        if stored.type not in FORMATS and stored.type not in FLOAT_TYPES:
            raise unsupported(self.file, f"the type {stored.type} for {stored.name}")
        self.used.add(stored.name)
        return stored

    def matrix(self, name: str, *shape: int) -> Operand:
        """(rows, k), or (experts, rows, k)."""
        stored = self.stored(name, shape)
        return self._matrix(stored.name, stored.type, shape, stored)

    def table(self, name: str, rows: int, width: int) -> Operand:
        table = self.matrix(name, rows, width)
        self.needs[-1] = replace(self.needs[-1], use=Use.TABLE)
        return table

    def computed(self, name: str, type: str, shape: Shape, blocks: Callable[[], Array]) -> Operand:
        """A matrix that is made only when it is loaded."""
        return self._matrix(self.prefix + name, type, shape, blocks)

    def _matrix(self, name: str, type: str, shape: Shape, source: StoredTensor | Callable[[], Array]) -> Operand:
        kind, count = weight_type(type), math.prod(shape)
        nbytes = kind.row_bytes(count) if isinstance(kind, BlockFormat) else count * kind.itemsize
        buffer = Buffer(nbytes, Role.WEIGHT, name=name)
        operand = Packed(buffer, kind, shape) if isinstance(kind, BlockFormat) else Tensor.dense(buffer, shape, kind)
        self.needs.append(Need(operand, Use.EXPERTS if len(shape) == 3 else Use.MATRIX, self.layer, source))
        return operand

    def values(self, name: str, *shape: int) -> Array:
        return decoded(self.stored(name, shape)).reshape(shape)

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.constant(self.prefix + name, self.values(name, *shape))

    def optional(self, name: str, *shape: int) -> Tensor | None:
        return self.vector(name, *shape) if self.has(name) else None

    def constant(self, name: str, values: Array) -> Tensor:
        return self._tensor(name, values.shape, values.dtype, Use.VECTOR, values)

    def number(self, name: str, value: float) -> Tensor:
        return self.constant(self.prefix + name, np.full(1, value, F32))

    def skip(self, *names: str) -> None:
        """Tensors that a file or an adapter may hold, though they play no part."""
        self.used.update(f"{self.prefix}{name}.{suffix}" for name in names for suffix in ("weight", "bias", "scale"))
        for adapter in self.adapters:
            adapter.used.update(f"{self.prefix}{name}.weight.lora_{half}" for name in names for half in "ab")

    def cache(self, name: str, heads: int, size: int) -> Tensor:
        return self._tensor(self.prefix + name, *self._pages(name, self.pages, heads, size), Use.CACHE)

    def window_cache(self, name: str, heads: int, size: int, window: int) -> Tensor:
        """It goes with `Batch.windowed`."""
        pages = self._pages(name, self.window_pages, heads, size)
        return self._tensor(self.prefix + name, *pages, Use.WINDOW, reach=pages_in_reach(window))

    def _pages(self, name: str, count: int, heads: int, size: int) -> tuple[Shape, DType]:
        width, dtype = (q8_cache.cell_bytes(size), U8) if name in self.q8_caches else (size, F16)
        return (count, heads, PAGE, width), dtype

    def states(self, name: str, *shape: int) -> Tensor:
        return self._tensor(self.prefix + name, (self.slots, *shape), F32, Use.STATE)

    def _tensor(
        self, name: str, shape: Shape, dtype: DType, use: Use, source: Array | None = None, reach: int = 0
    ) -> Tensor:
        tensor = Tensor.empty(shape, dtype)
        tensor.buffer.role, tensor.buffer.name = Role.WEIGHT if use is Use.VECTOR else Role.STATE, name
        self.needs.append(Need(tensor, use, self.layer, source, reach))
        return tensor

    def refuse_unused(self, skipped_blocks: range) -> None:
        """A model that leaves out a layer's tensor, or any weight, would be wrong in silence."""
        for name in self.file.stored:
            block = re.match(r"blk\.(\d{1,9})\.", name)
            matters = int(block[1]) not in skipped_blocks if block else name.endswith((".weight", ".bias", ".scale"))
            if matters and name not in self.used:
                raise unsupported(self.file, f"the tensor {name!r:.80} in a {self.keys.architecture}")


def decoded(stored: StoredTensor) -> Array:
    kind = weight_type(stored.type)
    floats = kind.decode(stored.blocks) if isinstance(kind, BlockFormat) else stored.blocks.view(kind)
    return floats.astype(F32).reshape(stored.shape)
