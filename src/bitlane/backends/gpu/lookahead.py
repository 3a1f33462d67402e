"""Keeps memory busy between launches: one that has asked for its last weights fetches some of the next one's to L2."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bitlane.backends.gpu.device import WARP, Launch
from bitlane.backends.steps import Argument, Step
from bitlane.ops import Operand
from bitlane.tensor import Buffer, Tensor, ceil_div

LINE_BYTES, MOST_BYTES = 128, 6_000_000
REACH = 2  # in launches. Further on, the next product has had the time to fetch for itself.
NOTHING = None, (None, 1, 1), 1, 0, 0, 0


@dataclass(frozen=True, kw_only=True)
class Streaming(Launch):
    """Its second argument says whether it guesses its experts. Its last is a Lookahead of gpu/mul_mat/stream.h."""

    weight: Operand  # its first
    matrix_bytes: int
    ids: Tensor | None
    routing: Argument
    may_look_ahead: bool


def with_lookahead(steps: Sequence[Step]) -> list[Step]:
    streaming = {place: step for place, step in enumerate(steps) if isinstance(step, Streaming)}
    chosen_at, linked = _first_uses(steps, {step.ids.buffer for step in streaming.values() if step.ids}), list(steps)
    for place, step in streaming.items():
        guesses = not step.ids or chosen_at[step.ids.buffer] != place - 1
        following = next(filter(None, map(streaming.get, range(place + 1, place + 1 + REACH))), None)
        # Its experts must be known before this launch starts. One that reads experts itself has no memory to spare.
        if following and following.ids and (step.ids or chosen_at[following.ids.buffer] >= place - 1):
            following = None
        lookahead = _looking_at(following, step) if following and step.may_look_ahead else NOTHING
        follows, _, *operands, _ = step.arguments
        linked[place] = replace(step, arguments=(follows, guesses, *operands, lookahead))
    return linked


def _first_uses(steps: Sequence[Step], buffers: set[Buffer]) -> dict[Buffer, int]:
    backwards = reversed(list(enumerate(steps))) if buffers else ()
    return {buffer: place for place, step in backwards for buffer in step.buffers() if buffer in buffers}


def _looking_at(following: Streaming, step: Streaming) -> Argument:
    matrix_bytes, chosen = following.matrix_bytes, following.ids.size if following.ids else 1
    unit = ceil_div(math.prod((*step.grid, *step.block)) // WARP, chosen) * LINE_BYTES  # a line for each warp
    share, fetched = (size // unit * LINE_BYTES for size in (matrix_bytes, min(matrix_bytes, MOST_BYTES // chosen)))
    return following.weight, following.routing, chosen, matrix_bytes, share, fetched
