"""Launching the moves of an eager call, which are made natively and have no plan."""

from functools import cache

from bitlane._executor import Copy
from bitlane.backends.gpu.copies.arguments import FEW_MOVES, MANY_MOVES, THREADS, WORDS_PER_THREAD
from bitlane.backends.gpu.device import Instance, instance
from bitlane.tensor import DType
from bitlane.tensor.dtypes import NATIVE_NAMES

MOST_BYTES = 64 << 20  # beyond which a faster kernel may repay its plan at once


@cache
def _kernel(to: DType | str, source: DType | str, capacity: int) -> Instance:
    return instance("copies/general.cu", "general_copy", to, source, capacity)


def launches(work: Copy, inputs: int) -> list[tuple[Instance, int, int, bytes]] | None:
    """Each one's kernel, blocks, threads and parameter, or None if the work needs a plan."""
    nbytes, _, converts = work.measure()
    types = (work.to_type, work.source_type) if converts else ("Raw", "Raw")
    if nbytes > MOST_BYTES or (converts and not all(dtype in NATIVE_NAMES for dtype in types)):
        return None
    capacity = FEW_MOVES if inputs <= FEW_MOVES else MANY_MOVES
    tables, kernel = work.gpu_tables(capacity, THREADS * WORDS_PER_THREAD), _kernel(*types, capacity)
    return None if tables is None else [(kernel, blocks, THREADS, table) for blocks, table in tables]
