"""Element types."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]

F32: DType = np.dtype(np.float32)
F16: DType = np.dtype(np.float16)
BF16: DType = np.dtype(ml_dtypes.bfloat16)
I32: DType = np.dtype(np.int32)
U8: DType = np.dtype(np.uint8)
FLOATS = (F32, F16, BF16)

# What kernels call them.
NATIVE_NAMES = {F32: "f32", F16: "f16", BF16: "bf16", I32: "i32"}
