"""Kernels for what lies between the projections of a model."""

from typing import Any

from bitlane.backends.cpu.device import Cpu
from bitlane.backends.kernel import Kernel

KERNELS: tuple[Kernel[Any, Cpu], ...] = ()
