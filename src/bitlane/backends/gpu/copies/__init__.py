"""Kernels for copy and concat."""

from typing import Any

from bitlane.backends.gpu.device import Gpu
from bitlane.backends.kernel import Kernel

KERNELS: tuple[Kernel[Any, Gpu], ...] = ()
