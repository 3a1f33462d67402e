"""Kernels for copy and concat."""

from bitlane.backends.copies import copy_kernels
from bitlane.backends.cpu.copies.general import GENERAL
from bitlane.backends.cpu.copies.rows import BLOCK, ROWS
from bitlane.backends.cpu.copies.short_rows import SHORT_ROWS
from bitlane.backends.cpu.copies.transpose import TRANSPOSE

KERNELS = copy_kernels(SHORT_ROWS, TRANSPOSE, BLOCK, ROWS, GENERAL)
