"""The 8-bit cache: Q8_0's arithmetic, with a float16 scale for each 32 values of a head.

It is uint8 (pages, heads, PAGE, bytes a cell). A page of one head holds its cells' codes, and then their scales.
"""

import numpy as np

from bitlane.ops.batch import PAGE
from bitlane.tensor import F16, F32, U8, Array, Tensor, ceil_div

BLOCK, ZERO, PEAK = 32, 128, 127
LEAST_TOO_LARGE = 65000  # a block with such a value might decode past float16, and becomes NaN


def is_q8(cache: Tensor | None) -> bool:
    return cache is not None and cache.dtype == U8


def cell_bytes(size: int) -> int:
    return size + ceil_div(size, BLOCK) * F16.itemsize


def planes(cache: Array, size: int) -> tuple[Array, Array]:
    """Views of the codes and of the scales, each (pages, heads, PAGE, ...)."""
    flat, cells = cache.reshape(*cache.shape[:2], -1), (*cache.shape[:3], -1)
    return flat[..., : PAGE * size].reshape(cells), flat[..., PAGE * size :].view(F16).reshape(cells)


def encoded(x: Array) -> tuple[Array, Array]:
    peaks = np.maximum.reduceat(np.abs(x, dtype=F32), range(0, x.shape[-1], BLOCK), axis=-1)
    scales = np.where(peaks < LEAST_TOO_LARGE, peaks / np.float32(PEAK), np.nan).astype(F16)
    each = _for_each_value(scales, x.shape[-1])
    levels = np.divide(x, each, out=np.zeros(x.shape, F32), where=each > 0)
    return (np.rint(levels.clip(-PEAK, PEAK)) + ZERO).astype(U8), scales


def decoded(codes: Array, scales: Array) -> Array:
    values: Array = (codes.astype(F32) - ZERO) * _for_each_value(scales, codes.shape[-1])
    return values


def _for_each_value(scales: Array, size: int) -> Array:
    return scales.astype(F32).repeat(BLOCK, axis=-1)[..., :size]
