"""Kernels for copy and concat."""

from bitlane.backends.copies import copy_kernels
from bitlane.backends.gpu.copies.general import GENERAL

KERNELS = copy_kernels(GENERAL)
