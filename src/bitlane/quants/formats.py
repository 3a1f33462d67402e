"""The table of block formats. Each row has a decoder of the same name in kernels/formats."""

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property, partial

import gguf
import ml_dtypes
import numpy as np
from gguf import quants

from bitlane.errors import BitlaneError
from bitlane.quants.stored import STORED_TYPES
from bitlane.tensor import BF16, F16, F32, Array, DType, Shape


class Family(Enum):
    """How levels follow from codes; see kernels/formats/format.h."""

    LINEAR = auto()
    TABLE = auto()
    GRID = auto()
    SHIFTED = auto()
    TRITS = auto()
    FLOAT = auto()  # no levels: a code is a small float, and rows stay as the file has them


@dataclass(frozen=True, eq=False)  # hashed at every eager call, and by identity that is free
class BlockFormat:
    name: str
    family: Family
    codebook_owner: str = ""  # the format whose codebook this one borrows
    definition: Callable[[Array], Array] | None = None  # from rows of one block to weights, if gguf has none

    @cached_property
    def block_weights(self) -> int:
        return STORED_TYPES[self.name].block_weights

    @cached_property
    def block_bytes(self) -> int:
        return STORED_TYPES[self.name].block_bytes

    @cached_property
    def codebook(self) -> Array | None:
        """int8 (codes, weights a code)."""
        if self.family not in (Family.TABLE, Family.GRID, Family.SHIFTED):
            return None
        owner = getattr(quants, self.codebook_owner or self.name)
        if self.family is Family.TABLE:
            return np.array(owner.kvalues, np.int8)[:, None]
        owner.init_grid()
        return np.array(owner.grid[0, 0], np.int8)

    def row_bytes(self, weights: int) -> int:
        return weights // self.block_weights * self.block_bytes

    def weights_shape(self, blocks_shape: Shape) -> Shape:
        return (*blocks_shape[:-1], blocks_shape[-1] // self.block_bytes * self.block_weights)

    def decode(self, blocks: Array) -> Array:
        """The definition of the format: uint8 (..., bytes a row) to float32 (..., weights a row)."""
        if self.definition:
            return self.definition(blocks.reshape(-1, self.block_bytes)).reshape(self.weights_shape(blocks.shape))
        return gguf.dequantize(blocks, gguf.GGMLQuantizationType[self.name])

    def __str__(self) -> str:
        return self.name


def _scaled_codes(blocks: Array, levels: tuple[int, ...]) -> Array:
    """A block is a float16 scale, then a code for each weight, from the lowest bits of each byte up."""
    width = (len(levels) - 1).bit_length()
    of_byte = np.array(levels, F32)[np.arange(256)[:, None] >> np.arange(0, 8, width) & len(levels) - 1]
    return np.asarray(blocks[:, None, :2].copy().view(F16) * of_byte[blocks[:, 2:]])


def _float8(blocks: Array) -> Array:
    return np.asarray(blocks.view(ml_dtypes.float8_e4m3fn), F32)


FLOAT_TYPES = {"F32": F32, "F16": F16, "BF16": BF16}
FORMATS = {
    row.name: row
    for row in (
        BlockFormat("Q1_0", Family.LINEAR, definition=partial(_scaled_codes, levels=(-1, 1))),
        BlockFormat("Q2_0", Family.LINEAR, definition=partial(_scaled_codes, levels=(-1, 0, 1, 2))),
        BlockFormat("Q4_0", Family.LINEAR),
        BlockFormat("Q4_1", Family.LINEAR),
        BlockFormat("Q5_0", Family.LINEAR),
        BlockFormat("Q5_1", Family.LINEAR),
        BlockFormat("Q8_0", Family.LINEAR),
        BlockFormat("Q2_K", Family.LINEAR),
        BlockFormat("Q3_K", Family.LINEAR),
        BlockFormat("Q4_K", Family.LINEAR),
        BlockFormat("Q5_K", Family.LINEAR),
        BlockFormat("Q6_K", Family.LINEAR),
        BlockFormat("TQ1_0", Family.TRITS),
        BlockFormat("TQ2_0", Family.LINEAR),
        BlockFormat("IQ1_S", Family.SHIFTED),
        BlockFormat("IQ1_M", Family.SHIFTED),
        BlockFormat("IQ2_XXS", Family.GRID),
        BlockFormat("IQ2_XS", Family.GRID),
        BlockFormat("IQ2_S", Family.GRID),
        BlockFormat("IQ3_XXS", Family.GRID),
        BlockFormat("IQ3_S", Family.GRID),
        BlockFormat("IQ4_NL", Family.TABLE),
        BlockFormat("IQ4_XS", Family.TABLE, codebook_owner="IQ4_NL"),
        BlockFormat("MXFP4", Family.TABLE),
        BlockFormat("NVFP4", Family.TABLE),
        BlockFormat("F8_E4M3", Family.FLOAT, definition=_float8),
    )
}


def weight_type(name: str) -> BlockFormat | DType:
    if name in FLOAT_TYPES:
        return FLOAT_TYPES[name]
    if name in FORMATS:
        return FORMATS[name]
    raise BitlaneError(f"unknown weight type {name!r}; use one of {', '.join([*FLOAT_TYPES, *FORMATS])}")
