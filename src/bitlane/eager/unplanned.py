"""concat and copy with no plan: planning takes longer than most copies, and most shapes come once.

Each function returns None for a call that it leaves to a plan, such as one that deserves an error.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from functools import cache, lru_cache, partial
from typing import Any, cast

import numpy as np

from bitlane._executor import Copy
from bitlane.backends import open_device
from bitlane.backends.cpu.copies.short_rows import LEAST_ROWS
from bitlane.backends.cpu.copies.unplanned import Copier
from bitlane.backends.cpu.device import Cpu
from bitlane.backends.gpu.backend import GpuBackend
from bitlane.backends.gpu.copies.unplanned import launches
from bitlane.backends.steps import Executable
from bitlane.eager.call import CACHED_PROGRAMS, Op, program_for
from bitlane.eager.libraries import CLASS_BITS, HOST, LIBRARIES, Library, Signature
from bitlane.tensor.moves import SHORT_ROW, Path

READY, REFUSED, NEEDS_TWO_PASSES = range(3)  # what Copy.aim returns
RUNS_A_PLAN = 1 << 19  # for each input: so many short runs take as long to copy as their plan takes to make


def concat(op: Op, arrays: Sequence[Any], axis: int, out: Any) -> Any:
    """On the host."""
    work = Copy.of(arrays, _HOST_VIEWS)
    if work is None or work.source_type.hasobject or (shape := work.join(axis)) is None:
        return None
    if out is None:
        out, target = LIBRARIES[type(arrays[0])].empty(arrays[0], shape)
    else:
        LIBRARIES[type(target := out)].before_write(out)
    if (aim := work.aim(target)) == NEEDS_TWO_PASSES:
        return copy(None, concat(op, arrays, axis, None), out)
    return out if aim == READY and _run(work, op, axis, arrays, out) else None


def copy(op: Op | None, source: Any, out: Any) -> Any:
    """On the host."""
    work = Copy.of((source,), _HOST_VIEWS)
    if work is None or work.source_type.hasobject or (aim := work.aim(out)) == REFUSED:
        return None
    LIBRARIES[type(out)].before_write(out)
    if aim == NEEDS_TWO_PASSES:
        dense = LIBRARIES[np.ndarray].empty(np.empty(0, work.source_type), source.shape)[0]
        return copy(op, copy(op, source, dense), out)
    return out if _run(work, op, None, (source,), out) else None


def on_gpu(axis: int | None, arrays: Sequence[Any], out: Any, signatures: Sequence[Signature]) -> Any:
    """A concat, or with no `axis` a copy. `arrays` ends with `out` if there is one."""
    library, _, dtype, _, _, place = signatures[0]
    if any(signature[-1] != place for signature in signatures) or not (gpu := _gpu(library, dtype, place)):
        return None
    sources = arrays if out is None else arrays[:-1]
    if (work := Copy.of(sources, _GPU_VIEWS)) is None or (shape := () if axis is None else work.join(axis)) is None:
        return None
    if out is None:
        out, target = library.empty(arrays[0], shape)
    else:
        LIBRARIES[type(target := out)].before_write(out)
    if work.aim(target) != READY or (todo := launches(work, len(sources))) is None:
        return None
    for launch in todo:
        gpu.launch_once(*launch, library.stream(arrays[0]))
    return out


class _Views(dict[type, Callable[[Any], Any]]):
    def __init__(self, on_gpu: bool) -> None:
        self._on_gpu = on_gpu

    def __missing__(self, kind: type) -> Callable[[Any], Any]:
        view = LIBRARIES[kind].native_view
        return self.setdefault(kind, partial(view, on_gpu=True) if self._on_gpu else view)


_HOST_VIEWS, _GPU_VIEWS = _Views(on_gpu=False), _Views(on_gpu=True)


@cache
def _gpu(library: Library, dtype: Any, place: Any) -> GpuBackend | None:
    device = open_device(library.describe(dtype, (), (), place).device)
    return device if isinstance(device, GpuBackend) else None


@cache
def _copier() -> Copier:
    return Copier(cast("Cpu", open_device(HOST)))


@dataclass(slots=True)
class _Layout:
    """Only `short_rows` gains from a plan, so a layout of short runs gets one once it has recurred enough to pay."""

    runs: int = 0  # in its calls so far
    is_planned: bool = False
    executable: Executable | None = None


@lru_cache(CACHED_PROGRAMS)
def _layout(key: bytes) -> _Layout:
    return _Layout()


def _run(work: Copy, op: Op | None, constant: Hashable, arrays: Sequence[Any], out: Any) -> bool:
    nbytes, runs, converts = work.measure()
    if runs >= LEAST_ROWS and op and len(arrays) <= SHORT_ROW:
        layout = _layout(work.layout(CLASS_BITS))
        if not layout.is_planned and layout.runs >= max(RUNS_A_PLAN * len(arrays), 2 * runs):
            program = program_for(op, constant, arrays, out)
            layout.is_planned = True
            if program.kernel == Path.SHORT_ROWS and not program.arena_shape:
                layout.executable = program.executable
        if layout.executable:
            layout.executable.run(work.addresses(), None)
            return True
        layout.runs += runs
    return _copier().run(work, nbytes, runs, converts)
