"""Kernels that read weights."""

from typing import Any

from bitlane.backends.cpu.device import Cpu
from bitlane.backends.cpu.mul_mat import lookups, products
from bitlane.backends.cpu.mul_mat.packing import pack, unpack
from bitlane.backends.kernel import Kernel

KERNELS: tuple[Kernel[Any, Cpu], ...] = (*products.KERNELS, *lookups.KERNELS)

__all__ = ["KERNELS", "pack", "unpack"]
