"""Tensors as views of buffers, and the algebra of their shapes and strides."""

from bitlane.tensor.buffer import ALIGNMENT, Buffer, Role
from bitlane.tensor.dtypes import BF16, F16, F32, FLOATS, I32, U8, Array, DType
from bitlane.tensor.layout import Shape, ceil_div, round_up
from bitlane.tensor.view import Tensor

__all__ = [
    "ALIGNMENT",
    "BF16",
    "F16",
    "F32",
    "FLOATS",
    "I32",
    "U8",
    "Array",
    "Buffer",
    "DType",
    "Role",
    "Shape",
    "Tensor",
    "ceil_div",
    "round_up",
]
