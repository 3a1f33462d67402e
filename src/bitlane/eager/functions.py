"""concat, copy and mul_mat, on NumPy, PyTorch or CuPy arrays with any strides."""

from collections.abc import Sequence
from dataclasses import replace
from numbers import Integral
from typing import Any, TypeVar

import numpy as np

from bitlane import ops
from bitlane.eager import unplanned
from bitlane.eager.call import call
from bitlane.eager.libraries import HOST, LIBRARIES
from bitlane.eager.qtensor import QTensor
from bitlane.errors import BitlaneError
from bitlane.ops.concat import joined_shape
from bitlane.tensor import I32, Tensor

ArrayT = TypeVar("ArrayT")


def concat(arrays: Sequence[ArrayT], *, axis: int = 0, out: ArrayT | None = None) -> ArrayT:
    """Join arrays of one type along an axis. QTensors of one type join too, by rows or at block boundaries."""
    check_concat(arrays, axis)
    if isinstance(arrays[0], QTensor):
        return _concat_packed(arrays, axis, out)  # type: ignore[return-value]
    joined = unplanned.concat(_concat, arrays, axis, out)
    return call(_concat, axis, arrays, out, None, unplanned.on_gpu) if joined is None else joined  # type: ignore[no-any-return]


def copy(src: Any, dst: ArrayT) -> ArrayT:
    """Write the elements of `src`, in order, into `dst`, which has as many. Returns `dst`.

    The types are equal, or both among float32, float16, bfloat16 and int32.
    """
    if dst is None:
        raise BitlaneError("copy needs a destination array, not None")
    if unplanned.copy(_copy, src, dst) is None:
        call(_copy, None, (src,), dst, None, unplanned.on_gpu)
    return dst


def mul_mat(w: Any, x: ArrayT, *, experts: Any = None) -> ArrayT:
    """x @ w.T, in x's type. `w` is a QTensor or a float array (rows, k), and x is (..., k).

    With `experts`, integers (..., used), w is (experts, rows, k) and the result (..., used, rows). x is then
    (..., k), or (..., used, k) to give each of a token's experts an input of its own.
    """
    op, arrays = (trace_mul_mat, (x,)) if experts is None else (_mul_mat_indexed, (x, experts))
    if experts is not None:
        _check_experts(experts, w.shape if isinstance(w, QTensor) else LIBRARIES[type(w)].inspect(w)[1][3])
    if isinstance(w, QTensor):
        return call(op, None, arrays, None, w._argument)  # type: ignore[no-any-return]
    return call(op, None, (*arrays, w))  # type: ignore[no-any-return]


def check_concat(arrays: object, axis: object) -> None:
    if not isinstance(arrays, (list, tuple)) or not arrays:
        raise BitlaneError("concat needs a list of at least one array")
    if not isinstance(axis, (int, Integral)):
        raise BitlaneError(f"axis is {axis!r:.40}; give a whole number")


def _concat(axis: int, out: Tensor | None, *parts: Tensor) -> Tensor:
    return ops.concat(parts, int(axis), out)


def _copy(_: None, out: Tensor | None, source: Tensor) -> Tensor:
    return ops.copy(source, out or Tensor.empty(source.shape, source.dtype))


def trace_mul_mat(_: None, out: None, x: Tensor, weight: ops.Operand) -> Tensor:
    return ops.mul_mat(weight, x)


def _mul_mat_indexed(_: None, out: None, x: Tensor, ids: Tensor, weight: ops.Operand) -> Tensor:
    # What topk and argsort give is 64-bit, and an id lies in its first, low word.
    return ops.mul_mat_indexed(weight, x, replace(ids, dtype=I32) if ids.dtype == np.int64 else ids)


def _check_experts(experts: Any, weights_shape: Sequence[int]) -> None:
    """Only on the host: reading ids that are on a GPU would make it wait. There a bad id gives NaN."""
    library = LIBRARIES[type(experts)]
    if len(weights_shape) == 3 and str(library.inspect(experts)[1][-1]) == HOST:
        ids = library.to_numpy(experts)
        if ids.dtype.kind == "i" and (bad := ids[(ids < 0) | (ids >= weights_shape[0])]).size:
            raise BitlaneError(f"there is no expert {bad[0]}; give ids from 0 to {weights_shape[0] - 1}")


def _concat_packed(parts: Sequence[Any], axis: int, out: object) -> QTensor:
    if out is not None:
        raise BitlaneError("a QTensor cannot be written into; drop out=")
    kinds = {f"{p.type} on {p.device}" if isinstance(p, QTensor) else "a plain array" for p in parts}
    if len(kinds) > 1:
        raise BitlaneError(f"cannot concat {' and '.join(sorted(kinds))}; packed parts need one type and one device")
    joined_shape([part.shape for part in parts], int(axis))
    blocks = np.concatenate([part.to_blocks() for part in parts], axis)
    return QTensor.from_blocks(blocks, parts[0].type, device=parts[0].device)
