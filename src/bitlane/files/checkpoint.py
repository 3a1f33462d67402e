"""Reading the files of a transformers checkpoint."""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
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
class Sizes:
    """What conversion needs of any config.json. All are positive."""

    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    norm_epsilon: float

    def __post_init__(self) -> None:
        for key, value in asdict(self).items():
            if not all(0 < number < 2**32 for number in np.ravel(value)):
                raise ValueError(f"the model's {key.replace('_', ' ')} is {value}")

    @property
    def keys(self) -> dict[str, Any]:
        return {
            "block_count": self.layers,
            "context_length": self.context,
            "embedding_length": self.width,
            "feed_forward_length": self.feed_forward,
            "attention.head_count": self.heads,
            "attention.head_count_kv": self.kv_heads,
            "attention.key_length": self.head_size,
            "attention.value_length": self.head_size,
            "attention.layer_norm_rms_epsilon": self.norm_epsilon,
        }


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
