"""Every type that a GGUF file may store, whether or not a kernel reads it."""

from typing import NamedTuple

from gguf import GGML_QUANT_SIZES


class StoredType(NamedTuple):
    name: str
    number: int
    block_weights: int
    block_bytes: int


STORED_TYPES = {
    row.name: row
    for row in (
        *(StoredType(type.name, type.value, *sizes) for type, sizes in GGML_QUANT_SIZES.items()),
        # These are newer than the gguf package.
        StoredType("Q2_0", 42, 64, 18),
        StoredType("F8_E4M3", 43, 1, 1),
    )
}
STORED_BY_NUMBER = {row.number: row for row in STORED_TYPES.values()}
