"""Counting the packets that a case takes on the emulated DSP, whose times would mean nothing."""

from collections.abc import Collection
from typing import NamedTuple

from bitlane.backends.hexagon.device import Hexagon
from bitlane.backends.steps import Location
from bitlane.errors import BitlaneError
from bitlane.graph import Placer, Plan
from bitlane.harness.case import Case, Inputs
from bitlane.harness.check import check
from bitlane.tensor import Array, Role


class Counted(NamedTuple):
    kernels: tuple[str, ...]
    packets: int


def count_packets(case: Case, device: Hexagon, disabled: Collection[str] = ()) -> Counted:
    """Of a case that gives the right result."""
    drawn: list[Array] = []
    outcome = check(case, device, disabled, drawn)
    if outcome.status != "OK":
        raise BitlaneError(f"{case}: {outcome.status}: {outcome.detail}")
    plan = Plan(Inputs(device, drawn).build(case), Placer([device], disabled))
    arena, offsets = device.allocate(plan.arena_bytes[device], Role.PORT), plan.offsets[device]
    packets = device.count_packets(
        plan.steps_on(device),
        lambda buffer: Location(arena.address + offsets[buffer] if buffer in offsets else buffer.address),
    )
    return Counted(outcome.kernels, packets)
