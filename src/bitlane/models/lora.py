"""LoRA adapters: a matrix W acts as W + scale * B @ A, and stays packed.

All the adapters of one matrix become one, whose rank is the sum of theirs. A is stored like W, packed or not, so that
the fusion pass makes it a few more rows of W's product.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import gguf
import numpy as np

from bitlane import ops
from bitlane.errors import BitlaneError
from bitlane.files.gguf_file import GgufFile, StoredTensor
from bitlane.models.keys import unsupported
from bitlane.models.parameters import Adapter, Parameters, decoded
from bitlane.ops.add_low_rank import RANK_RUN
from bitlane.quants import is_quantized
from bitlane.tensor import F16, F32, U8, Array, Shape, Tensor, round_up

EMBEDDING = "token_embd"


@dataclass(frozen=True)
class _Pair:
    file: GgufFile
    a: StoredTensor  # (..., rank, k)
    b: StoredTensor  # (..., rows, rank)
    scale: float

    def factors(self) -> tuple[Array, Array]:
        """Each row of A peaks at one, so that neither float16 nor a block's scale loses it. B takes all the scale."""
        a, b = decoded(self.a), decoded(self.b)
        a = a.T if self.a.name.startswith(f"{EMBEDDING}.") else a
        peaks = np.abs(a).max(-1, keepdims=True, initial=1e-30)
        with np.errstate(all="ignore"):
            b = b * peaks.swapaxes(-1, -2) * np.float32(self.scale)
        if not np.isfinite(b).all():
            raise BitlaneError(f"{self.a.name[:-2]} of {self.file.path} is not finite; check the adapter and its scale")
        return a / peaks, b


class LowRank:
    """What the adapters add to the result of one matrix."""

    @classmethod
    def of(cls, p: Parameters, name: str, weight: ops.Operand) -> Self | None:
        pairs = [pair for adapter in p.adapters if (pair := _pair(p, adapter, name, weight.shape)) and pair.scale]
        return cls(p, name, weight, pairs) if pairs else None

    def __init__(self, p: Parameters, name: str, weight: ops.Operand, pairs: Sequence[_Pair]) -> None:
        *experts, rows, k = weight.shape[::-1] if name == EMBEDDING else weight.shape
        rank = round_up(sum(pair.b.shape[-1] for pair in pairs), RANK_RUN)

        def joined(which: int, axis: int) -> Array:
            whole = np.concatenate([pair.factors()[which] for pair in pairs], axis)
            padding = [(0, 0)] * whole.ndim
            padding[axis] = 0, rank - whole.shape[axis]
            return np.pad(whole, padding)

        def matrix(suffix: str, type: str, shape: Shape, which: int, *, transposed: bool = False) -> ops.Operand:
            def blocks() -> Array:
                values = joined(which, which - 2)
                values = np.ascontiguousarray(values.T if transposed else values, F16 if type == "F16" else F32)
                return gguf.quantize(values, gguf.GGMLQuantizationType[type]).view(U8)

            return p.computed(f"{name}.{suffix}", type, shape, blocks)

        if name == EMBEDDING:
            self._a = matrix("lora_a", "F16", (k, rank), 0, transposed=True)
        else:
            self._a = matrix("lora_a", "Q8_0" if is_quantized(weight) else "F16", (*experts, rank, k), 0)
        b = matrix("lora_b", "F32", (*experts, rows, rank) if experts else (rank, rows), 1, transposed=not experts)
        assert isinstance(b, Tensor)
        self._b = b

    def after_product(self, y: Tensor, x: Tensor) -> Tensor:
        return ops.add_low_rank(y, ops.mul_mat(self._a, x), self._b)

    def after_lookup(self, y: Tensor, tokens: Tensor) -> Tensor:
        return ops.add_low_rank(y, ops.get_rows(self._a, tokens), self._b)

    def after_experts(self, y: Tensor, x: Tensor, ids: Tensor) -> Tensor:
        return ops.add(y, ops.mul_mat_indexed(self._b, ops.mul_mat_indexed(self._a, x, ids), ids).reshape(*y.shape))


def _pair(p: Parameters, adapter: Adapter, name: str, shape: Shape) -> _Pair | None:
    file, names = adapter.file, [f"{p.prefix}{name}.weight.lora_{half}" for half in "ab"]
    if not all(name in file.stored for name in names):
        return None
    a, b = (file.stored[name] for name in names)
    *experts, rows, k = shape
    rank = b.shape[-1]
    wanted = ((rows, rank), (k, rank)) if name == EMBEDDING else ((*experts, rank, k), (*experts, rows, rank))
    if (a.shape, b.shape) != wanted or not rank:
        raise _for_another_model(p, file, f"its {names[0]} and lora_b are {a.shape} and {b.shape}, not {wanted}")
    adapter.used.update(names)
    alpha = file.metadata.get("adapter.lora.alpha", 0)
    return _Pair(file, a, b, adapter.scale * (alpha / rank if alpha else 1))


def require_fitting(p: Parameters, adapter: Adapter) -> None:
    file = adapter.file
    kind = file.metadata.get("general.type"), file.metadata.get("adapter.type")
    if kind != ("adapter", "lora") or not file.stored:
        raise BitlaneError(f"{file.path} is not a LoRA adapter; give one that convert_lora_to_gguf.py wrote")
    if (architecture := file.metadata.get("general.architecture")) != p.keys.architecture:
        raise _for_another_model(p, file, f"its architecture is {architecture!r:.40}, not {p.keys.architecture!r}")
    if "adapter.alora.invocation_tokens" in file.metadata:
        raise unsupported(file, "activation by invocation tokens (aLoRA)")
    if not isinstance(alpha := file.metadata.get("adapter.lora.alpha", 0), int | float):
        raise BitlaneError(f"{file.path} has the alpha {alpha!r:.40}, which is no number; convert it again")


def refuse_unused(p: Parameters, adapter: Adapter) -> None:
    for name in adapter.file.stored:
        if name not in adapter.used:
            if re.sub(r"\.lora_[ab]$", "", name) in p.file.stored:
                raise unsupported(adapter.file, f"the tensor {name!r:.80} in an adapter")
            raise _for_another_model(p, adapter.file, f"it has {name!r:.80}, and the model no such matrix")


def _for_another_model(p: Parameters, file: GgufFile, sign: str) -> BitlaneError:
    return BitlaneError(f"{file.path} is not an adapter for {p.file.path}: {sign}; give the model it was trained on")
