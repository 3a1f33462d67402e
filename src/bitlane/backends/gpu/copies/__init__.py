"""Kernels for copy and concat."""

from bitlane.backends.copies import copy_kernels
from bitlane.backends.gpu.copies.general import GENERAL
from bitlane.backends.gpu.copies.rows import BLOCK, ROWS
from bitlane.backends.gpu.copies.short_rows import SHORT_ROWS
from bitlane.backends.gpu.copies.transpose import TRANSPOSE

KERNELS = copy_kernels(SHORT_ROWS, TRANSPOSE, BLOCK, ROWS, GENERAL)
