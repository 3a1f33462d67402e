"""Running a case on a device, against the definitions."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from bitlane.backends import Device, open_device
from bitlane.graph import Arenas, Placer, Plan, Program
from bitlane.graph.place import Unsupported
from bitlane.harness.case import GUARD_BYTES, POISON, Case, Inputs, guarded_bytes
from bitlane.ops import Node
from bitlane.tensor import FLOATS, Array, Tensor


@dataclass(frozen=True)
class Outcome:
    status: Literal["OK", "FAIL", "not supported"]
    kernels: tuple[str, ...] = ()
    detail: str = ""


def nmse(actual: Array, expected: Array) -> float:
    """Infinite unless the two are non-finite in the same places."""
    actual, expected = actual.astype(np.float64), expected.astype(np.float64)
    finite = np.isfinite(expected)
    if not np.array_equal(finite, np.isfinite(actual)):
        return float("inf")
    error = float(np.square(actual[finite] - expected[finite]).sum())
    return error and error / max(float(np.square(expected[finite]).sum()), 1e-300)


def link(nodes: Sequence[Node], device: Device, disabled: Collection[str] = ()) -> Program:
    """With a poisoned arena, so that a kernel cannot count on what its scratch holds."""
    plan, arenas = Plan(nodes, Placer([device], disabled)), Arenas()
    arena = arenas.reserve(device, plan.arena_bytes[device])
    device.write(arena.address, np.full(arena.nbytes, POISON, np.uint8))
    return Program(plan, arenas)


def check(case: Case, device: Device, disabled: Collection[str] = (), drawn: list[Array] | None = None) -> Outcome:
    drawn = [] if drawn is None else drawn
    nodes = Inputs(device, drawn).build(case)
    try:
        program = link(nodes, device, disabled)
    except Unsupported as refusal:
        return Outcome("not supported", detail=str(refusal))
    program.run()
    oracle = open_device("reference")
    definitions = Inputs(oracle, drawn, decoded=True).build(case)
    link(definitions, oracle).run()

    kernels = tuple(placed.kernel.name for placed in program.plan.placed)
    ours, theirs = ([out for node in graph for out in node.writes()] for graph in (nodes, definitions))
    worst = 0.0
    for buffer, twin in {out.buffer: twin.buffer for out, twin in zip(ours, theirs, strict=True)}.items():
        actual, expected = guarded_bytes(device, buffer), guarded_bytes(oracle, twin)
        if case.bound:
            views = [out for out in ours if out.buffer is buffer and out.dtype in FLOATS]
            worst = max([worst, *(nmse(_within(actual, view), _within(expected, view)) for view in views)])
            for view in views:
                _within(actual, view)[...] = _within(expected, view)
        if not np.array_equal(actual, expected):
            first = int(np.argmax(actual != expected)) - GUARD_BYTES
            return Outcome("FAIL", kernels, f"byte {first} of a buffer of {buffer.nbytes} differs")
    return Outcome("OK" if worst <= case.bound else "FAIL", kernels, f"NMSE {worst:.1e}" if case.bound else "")


def _within(guarded: Array, view: Tensor) -> Array:
    return np.ndarray(view.shape, view.dtype, guarded, GUARD_BYTES + view.offset, view.strides)
