"""Operands as kernels/cpu/layers/views.h takes them, and how finely their work is shared out."""

from bitlane.backends.cpu.device import Cpu
from bitlane.backends.steps import Argument
from bitlane.ops.q8_cache import is_q8
from bitlane.tensor import Tensor, ceil_div

LINE_FLOATS = 16
# Less work than this is done sooner than another thread can be handed it.
LEAST_ELEMENTS_PER_TASK = 8192
# The widest head or state row for which a thread's scratch memory is enough.
MAX_HEAD_SIZE = 1024


def rows(matrix: Tensor | None) -> Argument:
    return (matrix, matrix.step(0)) if matrix else (None, 0)


def heads(tensor: Tensor | None) -> Argument:
    return (tensor, tensor.step(0), tensor.step(1)) if tensor else (None, 0, 0)


def cache(pages: Tensor | None) -> Argument:
    return (pages, pages.shape[1], is_q8(pages)) if pages else (None, 0, False)


def tasks_for(cpu: Cpu, items: int, elements: int) -> int:
    """For `items` that a task takes whole, and that have `elements` among them."""
    return cpu.tasks(items, ceil_div(LEAST_ELEMENTS_PER_TASK * items, max(1, elements)))


def tasks_for_channels(cpu: Cpu, channels: int, elements: int) -> int:
    """Tasks take whole cache lines of channels, so that no two write to the same."""
    return tasks_for(cpu, ceil_div(channels, LINE_FLOATS), elements)
