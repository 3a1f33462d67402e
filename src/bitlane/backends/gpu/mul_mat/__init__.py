"""Kernels that read weights."""

from typing import Any

from bitlane.backends.gpu.device import Gpu
from bitlane.backends.gpu.mul_mat import (
    blas,
    decode,
    dense_mat_vec,
    float_batch,
    mat_batch,
    mat_mat,
    mat_vec,
    short_mat_mat,
)
from bitlane.backends.gpu.mul_mat.tiles import Packer, unpack
from bitlane.backends.kernel import Kernel

KERNELS: tuple[Kernel[Any, Gpu], ...] = (
    *mat_vec.KERNELS,
    *mat_batch.KERNELS,
    *mat_mat.KERNELS,
    float_batch.KERNEL,
    short_mat_mat.KERNEL,
    *dense_mat_vec.KERNELS,
    blas.KERNEL,
    *decode.KERNELS,
)

__all__ = ["KERNELS", "Packer", "unpack"]
