"""A file's metadata and tensor shapes, checked as a model's settings are read from them."""

import math
from dataclasses import dataclass, replace
from typing import Any, Self

from bitlane.errors import BitlaneError
from bitlane.files.gguf_file import GgufFile, StoredTensor


@dataclass(frozen=True)
class Keys:
    """Keys go without their architecture, and the tensors of a layer without their `blk.N.`."""

    file: GgufFile
    layer: int | None = None

    @property
    def architecture(self) -> str:
        return str(self.file.metadata.get("general.architecture"))

    @property
    def prefix(self) -> str:
        return "" if self.layer is None else f"blk.{self.layer}."

    def of_layer(self, layer: int | None) -> Self:
        return replace(self, layer=layer)

    def value(self, key: str, default: Any = None) -> Any:
        """An array holds a value for each layer."""
        value = self.file.metadata.get(f"{self.architecture}.{key}", default)
        if value is None:
            raise unusable(self.file, f"it has no {self.architecture}.{key}")
        by_layer = isinstance(value, list) and self.layer is not None and self.layer < len(value)
        return value[self.layer] if by_layer else value

    def count(self, key: str, default: int | None = None, *, least: int = 1, most: int = 2**31 - 1) -> int:
        value = self.value(key, default)
        if not isinstance(value, int) or not least <= value <= most:
            raise unusable(self.file, f"{self.architecture}.{key} is {value!r:.40}, not a count from {least} to {most}")
        return value

    def real(self, key: str, default: float | None = None) -> float:
        value = self.value(key, default)
        if not isinstance(value, int | float) or not 0 <= value < math.inf:
            raise unusable(self.file, f"{self.architecture}.{key} is {value!r:.40}, not a finite number, 0 or more")
        return float(value)

    def require(self, key: str, *implemented: object) -> None:
        """Refuse a feature that would change the result. An absent key has the first value."""
        value = self.value(key, implemented[0])
        if any(each not in implemented for each in (value if isinstance(value, list) else [value])):
            raise unsupported(self.file, f"{self.architecture}.{key} = {value!r:.40}")

    def has(self, name: str) -> bool:
        return self.prefix + name in self.file.stored

    def rows(self, name: str) -> int:
        return (1, *find_tensor(self.file, self.prefix + name).shape)[-2]

    def columns(self, name: str) -> int:
        return find_tensor(self.file, self.prefix + name).shape[-1]


def find_tensor(file: GgufFile, name: str) -> StoredTensor:
    if name not in file.stored:
        raise unusable(file, f"the tensor {name} is missing")
    if not math.prod(shape := file.stored[name].shape):
        raise unusable(file, f"the tensor {name} has shape {shape}, and so no weights")
    return file.stored[name]


def unusable(file: GgufFile, cause: str) -> BitlaneError:
    return BitlaneError(f"cannot run {file.path}: {cause}; download or convert it again")


def unsupported(file: GgufFile, feature: str) -> BitlaneError:
    return BitlaneError(f"{file.path} needs {feature}, which Bitlane does not implement; use a file without it")
