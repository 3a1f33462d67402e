"""Kernels for copy and concat."""

from typing import Any

from bitlane.backends.cpu.device import Cpu
from bitlane.backends.kernel import Kernel

KERNELS: tuple[Kernel[Any, Cpu], ...] = ()
