"""Keeps memory busy between launches: one that has asked for its last weights fetches some of the next one's to L2."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from bitlane.backends.gpu.device import WARP, Launch
from bitlane.backends.steps import Step
from bitlane.ops import Operand

LINE_BYTES, MOST_BYTES = 128, 8_000_000
NOTHING = None, 0, 0


@dataclass(frozen=True, kw_only=True)
class Streaming(Launch):
    """Its last argument is a Lookahead of kernels/gpu/mul_mat/stream.h."""

    weight: Operand | None  # its first, if that is known before it starts


def with_lookahead(steps: Sequence[Step]) -> list[Step]:
    return [*(_looking_at(following, step) for step, following in pairwise(steps)), *steps[-1:]]


def _looking_at(following: Step, step: Step) -> Step:
    if not (isinstance(step, Streaming) and isinstance(following, Streaming) and (wanted := following.weight)):
        return step
    lines = math.prod((*step.grid, *step.block)) // WARP * LINE_BYTES  # one for each warp
    share, fetched = (size // lines * LINE_BYTES for size in (wanted.nbytes, min(wanted.nbytes, MOST_BYTES)))
    return replace(step, arguments=(*step.arguments[:-1], (wanted, share, fetched)))
