"""Kernels for what lies between the projections of a model."""

from typing import Any

from bitlane.backends.cpu.device import Cpu
from bitlane.backends.cpu.layers import attention, choices, conv, prepare_attention, recurrences, rowwise
from bitlane.backends.kernel import Kernel

KERNELS: tuple[Kernel[Any, Cpu], ...] = (
    *rowwise.KERNELS,
    *prepare_attention.KERNELS,
    *attention.KERNELS,
    *conv.KERNELS,
    *recurrences.KERNELS,
    *choices.KERNELS,
)
