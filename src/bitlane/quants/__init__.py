"""GGUF's block formats, and weights that are stored in them."""

from bitlane.quants.formats import FLOAT_TYPES, FORMATS, BlockFormat, Family, weight_type
from bitlane.quants.packed import Packed

__all__ = ["FLOAT_TYPES", "FORMATS", "BlockFormat", "Family", "Packed", "weight_type"]
