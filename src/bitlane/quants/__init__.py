"""GGUF's block formats, and weights that are stored in them."""

from bitlane.quants.formats import FLOAT_TYPES, FORMATS, BlockFormat, Family, weight_type
from bitlane.quants.packed import Packed, is_quantized
from bitlane.quants.stored import STORED_BY_NUMBER, STORED_TYPES, StoredType

__all__ = [
    "FLOAT_TYPES",
    "FORMATS",
    "STORED_BY_NUMBER",
    "STORED_TYPES",
    "BlockFormat",
    "Family",
    "Packed",
    "StoredType",
    "is_quantized",
    "weight_type",
]
