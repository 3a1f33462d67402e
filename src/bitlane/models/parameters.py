"""A file's settings and tensors as an architecture asks for them, checked.

The tensors that it hands out have no memory yet. It notes what each needs, so that the engine can weigh a whole
model against its devices before it reads any weights.
"""

import math
from dataclasses import dataclass, field, replace
from enum import Enum, auto
from typing import Any, Self

from bitlane.errors import BitlaneError
from bitlane.files.gguf_file import GgufFile, StoredTensor
from bitlane.ops import Operand
from bitlane.quants import FLOAT_TYPES, FORMATS, BlockFormat, Packed, weight_type
from bitlane.tensor import F16, F32, Array, Buffer, DType, Role, Shape, Tensor


class Use(Enum):
    MATRIX = auto()  # stays in the file's type
    EXPERTS = auto()  # a stack of such matrices
    VECTOR = auto()  # float32, whatever the file's type
    CACHE = auto()  # grows with the context
    STATE = auto()  # recurrent


@dataclass(frozen=True)
class Need:
    operand: Operand
    use: Use
    layer: int
    source: StoredTensor | Array | None = None


@dataclass(frozen=True)
class Parameters:
    file: GgufFile
    capacity: int  # of a cache, in tokens
    layer: int = 0  # whose device the tensors go to
    prefix: str = ""
    needs: list[Need] = field(default_factory=list)

    @property
    def architecture(self) -> str:
        return str(self.file.metadata.get("general.architecture"))

    @property
    def width(self) -> int:
        return self.count("embedding_length")

    def of_layer(self, layer: int) -> Self:
        return replace(self, layer=layer, prefix=f"blk.{layer}.")

    def setting(self, key: str, default: Any = None) -> Any:
        """An array holds a value for each layer."""
        value = self.file.metadata.get(f"{self.architecture}.{key}", default)
        if value is None:
            raise self.unusable(f"it has no {self.architecture}.{key}")
        return value[self.layer] if isinstance(value, list) and self.layer < len(value) else value

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.setting(key, default)
        if not isinstance(value, int) or not least <= value <= most:
            raise self.unusable(f"{self.architecture}.{key} is {value!r:.40}, not a count from {least} to {most}")
        return value

    def real(self, key: str, default: float | None = None) -> float:
        value = self.setting(key, default)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise self.unusable(f"{self.architecture}.{key} is {value!r:.40}, not a finite number, 0 or more")
        return float(value)

    def require(self, key: str, *implemented: object) -> None:
        """Refuse a feature that would change the result. An absent key has the first value."""
        if (value := self.setting(key, implemented[0])) not in implemented:
            raise self.unsupported(f"{self.architecture}.{key} = {value!r:.40}")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.file.stored

    def rows(self, name: str) -> int:
        return (1, *self.stored(name).shape)[-2]

    def stored(self, name: str, shape: Shape | None = None) -> StoredTensor:
        if not self.has(name):
            raise self.unusable(f"the tensor {self.prefix}{name} is missing")
        stored = self.file.stored[self.prefix + name]
        # Converters differ on axes of one.
        if (shape and [n for n in stored.shape if n != 1] != [n for n in shape if n != 1]) or not stored.blocks.size:
            raise self.unusable(f"the tensor {stored.name} has shape {stored.shape}, not {shape or 'a matrix'}")
        if stored.type not in FORMATS and stored.type not in FLOAT_TYPES:
            raise self.unsupported(f"the type {stored.type} for {stored.name}")
        return stored

    def matrix(self, name: str, *shape: int) -> Operand:
        """(rows, k), or (experts, rows, k)."""
        stored = self.stored(name, shape)
        kind, buffer = weight_type(stored.type), Buffer(stored.blocks.size, Role.WEIGHT, name=stored.name)
        operand = Packed(buffer, kind, shape) if isinstance(kind, BlockFormat) else Tensor.dense(buffer, shape, kind)
        self.needs.append(Need(operand, Use.EXPERTS if len(shape) == 3 else Use.MATRIX, self.layer, stored))
        return operand

    def values(self, name: str, *shape: int) -> Array:
        stored = self.stored(name, shape)
        kind = weight_type(stored.type)
        floats = kind.decode(stored.blocks) if isinstance(kind, BlockFormat) else stored.blocks.view(kind)
        return floats.astype(F32).reshape(shape)

    def vector(self, name: str, *shape: int) -> Tensor:
        return self.constant(self.prefix + name, self.values(name, *shape))

    def constant(self, name: str, values: Array) -> Tensor:
        return self._tensor(name, values.shape, F32, Use.VECTOR, values)

    def cache(self, name: str, heads: int, size: int) -> Tensor:
        return self._tensor(self.prefix + name, (heads, self.capacity, size), F16, Use.CACHE)

    def state(self, name: str, *shape: int) -> Tensor:
        return self._tensor(self.prefix + name, shape, F32, Use.STATE)

    def _tensor(self, name: str, shape: Shape, dtype: DType, use: Use, source: Array | None = None) -> Tensor:
        tensor = Tensor.empty(shape, dtype)
        tensor.buffer.role, tensor.buffer.name = Role.WEIGHT if use is Use.VECTOR else Role.STATE, name
        self.needs.append(Need(tensor, use, self.layer, source))
        return tensor

    def unusable(self, cause: str) -> BitlaneError:
        return BitlaneError(f"cannot run {self.file.path}: {cause}; download or convert it again")

    def unsupported(self, feature: str) -> BitlaneError:
        return BitlaneError(
            f"{self.file.path} needs {feature}, which Bitlane does not implement; use a file without it"
        )
