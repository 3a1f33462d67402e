"""Reading the files of a transformers checkpoint."""

import json
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError

from bitlane.errors import BitlaneError


@dataclass(frozen=True)
class Weight:
    name: str
    source: str  # its name in the checkpoint
    shape: tuple[int, ...]  # there
    arrange: Callable[[NDArray[Any]], NDArray[Any]] = np.asarray
    exact_shape: tuple[int, ...] = ()  # for one that is no matrix, and so stays float32: its shape in the file

    @property
    def written_shape(self) -> tuple[int, ...]:
        return self.exact_shape or self.shape


@dataclass(frozen=True)
class Recipe:
    """What a config.json means for conversion."""

    architecture: str
    vocabulary: int
    width: int
    tied: bool
    keys: dict[str, Any]  # without the architecture
    weights: Callable[[Collection[str]], Iterator[Weight]]  # from the checkpoint's names; not the embedding or head
    redundant: str  # a pattern for the tensors that may be left out
    computed: dict[str, NDArray[np.float32]] = field(default_factory=dict)


def require_setting(key: str, value: object, *supported: object) -> None:
    if value not in supported:
        raise cannot_convert(f"a model whose {key} is {value!r}, only {' or '.join(map(str, supported))}")


def require_positive(sizes: Mapping[str, Any]) -> None:
    for key, value in sizes.items():
        if not all(0 < number < 2**32 for number in np.ravel(value)):
            raise ValueError(f"the model's {key.replace('_', ' ')} is {value}")


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Blame this file if it is absent, cannot be parsed or holds the wrong things."""
    try:
        yield path
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, SafetensorError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else getattr(error, "strerror", None) or error
        raise BitlaneError(f"cannot read {path}: {cause}; download the checkpoint again") from error


def optional_json(path: Path) -> dict[str, Any]:
    """Without its nulls, and empty if there is no such file."""
    with reading(path):
        document = json.loads(path.read_bytes()) if path.exists() else {}
        return {key: value for key, value in document.items() if value is not None}


def cannot_convert(what: str) -> BitlaneError:
    return BitlaneError(f"cannot convert {what}; use a GGUF file of the model instead")
