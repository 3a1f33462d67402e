"""Kernels for what lies between the projections of a model."""

from typing import Any

from bitlane.backends.gpu.device import Gpu
from bitlane.backends.gpu.layers import (
    attention,
    conv,
    delta_rule,
    low_rank,
    prepare_attention,
    ranking,
    rowwise,
    selective_scan,
)
from bitlane.backends.kernel import Kernel

KERNELS: tuple[Kernel[Any, Gpu], ...] = (
    *rowwise.KERNELS,
    *prepare_attention.KERNELS,
    *attention.KERNELS,
    *conv.KERNELS,
    *delta_rule.KERNELS,
    *selective_scan.KERNELS,
    *ranking.KERNELS,
    *low_rank.KERNELS,
)
