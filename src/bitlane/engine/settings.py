"""How a model is to be run."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np

from bitlane.errors import BitlaneError

MAX_CONTEXT, MAX_MICRO_BATCH, MAX_PARALLEL = 2**24, 8192, 256

UNITS = {"": 1} | {
    f"{prefix}{suffix}": base**power
    for power, prefix in enumerate("KMGT", 1)
    for suffix, base in (("", 1024), ("IB", 1024), ("B", 1000))
}

CACHE_TYPES = ("f16", "q8_0")

Lora = str | os.PathLike[str] | Mapping[Any, float] | None


@dataclass(frozen=True, kw_only=True)
class Settings:
    """None leaves a choice to the engine."""

    device: str = "auto"
    strict: bool = False
    threads: int | None = None
    context: int | None = None
    gpu_layers: int | None = None
    n_cpu_moe: int = 0
    gpu_memory: int | str | None = None  # on each GPU
    tensor_split: Sequence[float] | None = None
    op_offload: bool = True  # a GPU takes the CPU's weights for prompts
    parallel: int | None = None
    repeatable: bool = True
    cache_type: str | Sequence[str] = "f16"  # or that of the keys, and that of the values
    draft: str | os.PathLike[str] | None = "auto"
    draft_max: int | None = None
    draft_confidence: float = 0.0
    lora: Lora = None
    micro_batch: int | None = None
    fuse: bool = True
    disabled: Collection[str] = ()
    pool_tokens: int | None = None  # that the cache holds for all sequences; never under one context
    state_slots: int | None = None

    def __post_init__(self) -> None:
        require_count("context", self.context, 1)
        require_count("gpu_layers", self.gpu_layers, 0)
        require_count("n_cpu_moe", self.n_cpu_moe, 0)
        require_count("parallel", self.parallel, 1, MAX_PARALLEL)
        require_count("draft_max", self.draft_max, 0)
        if not (isinstance(self.draft_confidence, Real) and 0 <= self.draft_confidence < 1):
            raise BitlaneError(f"draft_confidence is {self.draft_confidence!r:.40}; give a number from 0 to under 1")
        require_count("the micro-batch", self.micro_batch, 1, MAX_MICRO_BATCH)
        self.gpu_bytes, self.q8_caches  # noqa: B018
        if (shares := self.tensor_split) is not None and not _are_shares(shares):
            raise BitlaneError(f"tensor_split is {shares!r:.40}; give a share for each GPU, such as 3 and 1")
        for name in ("strict", "repeatable", "op_offload"):
            if np.ndim(value := getattr(self, name)):
                raise BitlaneError(f"{name} is {value!r:.40}; give True or False")
        for path, scale in self.adapter_scales.items():
            if not (isinstance(scale, Real) and -1e30 < scale < 1e30):
                raise BitlaneError(f"the adapter {path} has the scale {scale!r:.40}; give a finite number")

    @property
    def adapter_scales(self) -> Mapping[Any, float]:
        if isinstance(self.lora, str | os.PathLike):
            return {self.lora: 1.0}
        if not isinstance(self.lora, Mapping | None):
            raise BitlaneError(f"lora is {self.lora!r:.40}; give an adapter's path, or a dict from paths to scales")
        return self.lora or {}

    @property
    def gpu_bytes(self) -> int | None:
        """A small count of bytes can only be a size whose unit was left out."""
        if self.gpu_memory is None:
            return None
        size = re.fullmatch(r"(\d{1,18}(?:\.\d*)?) *([KMGT]I?B|[KMGT]?)", str(self.gpu_memory).strip().upper())
        if not size or (not size[2] and float(size[1]) < 2**10):
            raise BitlaneError(f"gpu_memory is {self.gpu_memory!r:.40}; give a size such as 12GiB, or a count of bytes")
        return int(float(size[1]) * UNITS[size[2]])

    @property
    def q8_caches(self) -> list[str]:
        types = self.cache_type if isinstance(self.cache_type, list | tuple) else [self.cache_type] * 2
        if len(types) != 2 or not all(str(type).lower() in CACHE_TYPES for type in types):
            raise BitlaneError(f"cache_type is {self.cache_type!r:.40}; give {' or '.join(CACHE_TYPES)}")
        return [name for name, type in zip(("keys", "values"), types, strict=True) if str(type).lower() == "q8_0"]

    @property
    def is_strict(self) -> bool:
        return self.strict or os.environ.get("BITLANE_STRICT", "0") not in ("", "0")


def _are_shares(shares: Any) -> bool:
    is_list = isinstance(shares, Sequence | np.ndarray) and np.ndim(shares) == 1
    return is_list and all(isinstance(share, Real) and 0 <= float(share) < 1e30 for share in shares) and any(shares)


def require_count(name: str, value: object, least: int, most: int | None = None) -> None:
    """None passes."""
    if value is None or (isinstance(value, Integral) and least <= int(value) <= (most or int(value))):
        return
    raise BitlaneError(
        f"{name} is {value!r:.40}; give a whole number from {least}" + (f" to {most:,}" if most else " up")
    )
