"""The public ops and QTensor: one-node programs, cached."""

from bitlane.eager.functions import concat, copy, mul_mat
from bitlane.eager.qtensor import QTensor

__all__ = ["QTensor", "concat", "copy", "mul_mat"]
