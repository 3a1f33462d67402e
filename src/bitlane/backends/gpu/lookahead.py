"""Keeps memory busy between launches: one that has asked for its last weights fetches some of the next one's to L2."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from bitlane.backends.gpu.device import WARP, Launch
from bitlane.backends.steps import Step
from bitlane.ops import Operand

LINE_BYTES = 128
NOTHING = None, 0, 0, 0
# The bytes to fetch by a launch whose rings hold all its weights, and by one that streams them. A launch that follows
# at once gets the first pair, and one after other kernels the second.
ADJACENT_BYTES = 8_000_000, 4_000_000
DISTANT_BYTES = 8_000_000, 4_000_000


@dataclass(frozen=True, kw_only=True)
class Streaming(Launch):
    """Its last argument is a Lookahead of kernels/gpu/mul_mat/stream.h."""

    weight: Operand | None  # its first, if that is known before it starts


def with_lookahead(steps: Sequence[Step]) -> list[Step]:
    return list(_backwards(steps))[::-1]


def _backwards(steps: Sequence[Step]) -> Iterator[Step]:
    wanted, amounts = None, DISTANT_BYTES
    for step in reversed(steps):
        if not isinstance(step, Streaming):
            amounts = DISTANT_BYTES
            yield step
            continue
        if wanted:
            lines = math.prod((*step.grid, *step.block)) // WARP * LINE_BYTES  # one for each warp
            share, *sizes = (min(wanted.nbytes, size) // lines * LINE_BYTES for size in (wanted.nbytes, *amounts))
            step = replace(step, arguments=(*step.arguments[:-1], (wanted, share, *sizes)))
        wanted, amounts = step.weight, ADJACENT_BYTES
        yield step
