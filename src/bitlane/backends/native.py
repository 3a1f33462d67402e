"""The native code that is installed with the package."""

import ctypes
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path

from bitlane import _executor
from bitlane.backends.steps import Argument, Executable, Locate, Words

KERNEL_SOURCES = Path(__file__).parents[1] / "kernels"


@cache
def library(name: str) -> ctypes.CDLL:
    return ctypes.CDLL(str(next(Path(_executor.__file__).parent.glob(f"lib{name}.*"))))


def entry_point(library: ctypes.CDLL, name: str) -> int:
    """The address of what BL_ENTRY exported as `name`."""
    return ctypes.c_void_p.from_buffer(getattr(library, f"bl_{name}")).value or 0


def link_on_host(calls: Iterable[tuple[int, int, Sequence[Argument]]], locate: Locate, threads: int) -> Executable:
    """Each call is an entry point, its count of tasks and its arguments."""
    words = Words(locate)
    steps = [(entry, tasks, words.append(tuple(arguments))) for entry, tasks, arguments in calls]
    return _executor.Executable(steps, words.values, words.relocations, threads)
