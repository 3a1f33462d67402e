"""A format's levels and codebook, as kernels/cpu/mul_mat/codebook.h looks them up."""

import numpy as np

from bitlane.quants import BlockFormat, Family
from bitlane.tensor import Array

LEVELS_BYTES, MOST_PERMUTED = 64, 1024


def lookup_tables(format: BlockFormat, isa: str) -> Array:
    assert format.codebook is not None
    codebook = format.codebook.astype(np.int32) * (8 if format.family is Family.SHIFTED else 1)
    if format.family is Family.TABLE:
        return _biased(codebook[:, 0])
    values = np.unique(codebook)
    picked = np.resize(values, max(4, len(values)))
    levels = np.r_[picked, -picked] if format.family is Family.GRID else np.r_[picked + 1, picked - 1]
    numbers = np.searchsorted(values, codebook)
    entry = np.dtype(f"u{codebook.shape[1] // 2}")
    if isa == "portable":
        entries = np.stack([_joined(codebook[:, odd::2] & 0xFF, 8) for odd in (0, 1)]).astype(entry)
    elif isa != "avx512" or len(codebook) > MOST_PERMUTED:
        entries = _joined(numbers, 4).astype(entry)
    elif codebook.shape[1] == 4:
        entries = _joined(numbers[:, [[0, 1], [2, 3]]], 4).T.astype(np.uint8)
    else:
        return _paired_tables(levels, numbers)
    return np.concatenate([_biased(levels), entries.ravel().view(np.uint8)])


def _paired_tables(levels: Array, numbers: Array) -> Array:
    """The levels of each of a byte's four weights, by where an index has its magnitude and sign; then the entries."""
    index = np.arange(LEVELS_BYTES)
    places = (2, 0), (4, 1), (0, 4), (2, 5)
    tables = [_biased(levels)[(index >> magnitude & 3) + 4 * (index >> sign & 1)] for magnitude, sign in places]
    entries = _joined(numbers[:, [[4, 5, 0, 1], [6, 7, 2, 3]]], 2).T.astype(np.uint8)
    return np.concatenate([*tables, entries.ravel()])


def _biased(levels: Array) -> Array:
    """Plus the greatest magnitude, which makes them unsigned."""
    return np.resize(levels + np.abs(levels).max(), LEVELS_BYTES).astype(np.uint8)


def _joined(fields: Array, width: int) -> Array:
    """The last axis as one number, lowest field first."""
    return np.asarray((fields.astype(np.int64) << width * np.arange(fields.shape[-1])).sum(-1))
