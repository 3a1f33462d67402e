"""Bitlane runs GGUF weights, still packed, at the speed of memory.

The names here, and `bitlane.torch`, are public. All others are private.
"""

from bitlane.eager import QTensor, concat, copy, mul_mat
from bitlane.engine import load
from bitlane.errors import BitlaneError
from bitlane.files.gguf_file import read_gguf

__version__ = "0.2.0.dev0"

__all__ = ["BitlaneError", "QTensor", "concat", "copy", "load", "mul_mat", "read_gguf"]
