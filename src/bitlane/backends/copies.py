"""Makes a backend's kernels for copy and concat out of its routes, one for each path of the copy planner."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic
from weakref import WeakKeyDictionary

from bitlane.backends.kernel import DeviceT, Kernel, Refusal
from bitlane.backends.steps import Step
from bitlane.ops import Concat, Copy
from bitlane.tensor.moves import SHORT_ROW, Move, Path, Stage, plan_concat, plan_copy

# A route that leaves some of a stage to another adds a launch, which fewer bytes than this do not repay.
LEAST_SHARE_BYTES = 64 << 10
MISFITS = {
    Path.SHORT_ROWS: f"the destination is not dense rows of up to {SHORT_ROW} elements of the source's type",
    Path.TRANSPOSE: "no input is a transposed view of the destination's type",
    Path.BLOCK: "no input has long runs that are dense on both sides and need no conversion",
    Path.ROWS: "no input has gapped rows that are dense on both sides and need no conversion",
}


@dataclass(frozen=True)
class Route(Generic[DeviceT]):
    path: Path
    take: Callable[[Stage, DeviceT], Sequence[Move] | Refusal]  # the moves that it wants of a stage
    plan: Callable[[Stage, DeviceT], Sequence[Step]]  # given only those
    least_bytes: int = 0  # of work that repays its start
    least_share_bytes: int = LEAST_SHARE_BYTES

    def share(self, stage: Stage, device: DeviceT) -> Sequence[Move] | Refusal:
        moves = self.take(stage, device)
        if isinstance(moves, Refusal):
            return moves
        nbytes = sum(move.to.nbytes for move in moves)
        if nbytes < self.least_bytes:
            return Refusal(f"{nbytes} bytes are too few to gain from it")
        if nbytes < self.least_share_bytes and len(moves) < len(stage.moves):
            return Refusal(f"its share of the inputs, {nbytes} bytes, is too small for a launch of its own")
        return moves


def take_all(stage: Stage, device: object) -> Sequence[Move]:
    return stage.moves


def take_path(
    path: Path, gate: Callable[[Move, DeviceT], Refusal | None] = lambda move, device: None
) -> Callable[[Stage, DeviceT], Sequence[Move] | Refusal]:
    """Takes the moves that the planner gave this path, and that pass `gate`."""

    def take(stage: Stage, device: DeviceT) -> Sequence[Move] | Refusal:
        refusals = {move: gate(move, device) for move in stage.moves if move.path is path}
        taken = [move for move, refusal in refusals.items() if not refusal]
        return taken or next(filter(None, refusals.values()), Refusal(MISFITS[path]))

    return take


def copy_kernels(*routes: Route[DeviceT]) -> tuple[Kernel[Any, DeviceT], ...]:
    """A kernel accepts a node if its route takes some of the moves, and leaves the others to the later routes.

    The last route must take everything.
    """
    return tuple(
        Kernel(route.path.value, op, partial(_gate, route), partial(_plan, routes[rank:]))
        for rank, route in enumerate(routes)
        for op in (Copy, Concat)
    )


_planned: WeakKeyDictionary[Copy | Concat, list[Stage]] = WeakKeyDictionary()


def _stages(node: Copy | Concat) -> list[Stage]:
    if node not in _planned:
        _planned[node] = (
            plan_copy(node.out, node.source) if isinstance(node, Copy) else plan_concat(node.out, node.parts, node.axis)
        )
    return _planned[node]


def _gate(route: Route[DeviceT], node: Copy | Concat, device: DeviceT) -> Refusal | None:
    refusal = None if route.path is Path.GENERAL else Refusal("there is nothing to copy")
    for stage in _stages(node):
        share = route.share(stage, device)
        if not isinstance(share, Refusal):
            return None
        refusal = share
    return refusal


def _plan(routes: Sequence[Route[DeviceT]], node: Copy | Concat, device: DeviceT) -> list[Step]:
    steps: list[Step] = []
    for stage in _stages(node):
        for route in routes:
            if stage.moves and not isinstance(share := route.share(stage, device), Refusal):
                steps += route.plan(Stage(share, stage.short_rows), device)
                taken = set(share)
                stage = Stage([move for move in stage.moves if move not in taken])
    return steps
