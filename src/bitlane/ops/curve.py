"""The curves that a gate passes through before it multiplies. kernels/common/curves.h has their other side."""

import math
from enum import IntEnum

import numpy as np

from bitlane.ops.functions import silu
from bitlane.tensor import Array

_erfc = np.vectorize(math.erfc, otypes=[np.float32])


class Curve(IntEnum):
    SILU = 0
    GELU_TANH = 1
    GELU = 2
    RELU = 3

    def of(self, x: Array) -> Array:
        match self:
            case Curve.SILU:
                return silu(x)
            case Curve.GELU_TANH:
                return np.asarray(x / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3))))
            case Curve.GELU:
                return np.asarray(x / 2 * _erfc(-x / math.sqrt(2)))
            case Curve.RELU:
                return np.asarray(np.maximum(x, 0))
