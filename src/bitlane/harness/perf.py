"""The figures of perf-ops. A case that the kernel `ab` runs is also measured without it."""

import statistics
from collections.abc import Sequence
from typing import Any, TypeAlias

from bitlane.backends import Device
from bitlane.backends.hexagon.device import Hexagon
from bitlane.harness.case import Case
from bitlane.harness.packets import count_packets
from bitlane.harness.timing import Bandwidth, Ratio, abba, prepare

Row: TypeAlias = dict[str, Any]  # as the JSON has it
AB_ROUNDS = 5


def measure(case: Case, device: Device, probe: Bandwidth, disabled: Sequence[str], ab: str | None) -> Row:
    timed, *slower = prepare(case, device, disabled, ab)
    comparison: Row = {}
    if slower:
        rounds, slower_rounds = abba([timed, *slower], device, AB_ROUNDS)
        seconds, ratio = statistics.median(rounds), Ratio.of(slower_rounds, rounds)
        comparison["without"] = {"kernels": slower[0].kernels, "us": statistics.median(slower_rounds) * 1e6}
        comparison |= {"speedup": ratio.median, "speedup_low": ratio.low, "speedup_high": ratio.high}
    else:
        seconds = timed.measure(device)
    rate, bandwidth = timed.bytes_moved / seconds, probe.sample()
    return {
        **_labels(case, device),
        "kernels": timed.kernels,
        "bytes": timed.bytes_moved,
        "us": seconds * 1e6,
        "gb_per_s": rate / 1e9,
        "bandwidth_gb_per_s": bandwidth / 1e9,
        "bandwidth_share": rate / bandwidth,
        **comparison,
    }


def count(case: Case, device: Hexagon, disabled: Sequence[str], ab: str | None) -> Row:
    counted = count_packets(case, device, disabled)
    row = _labels(case, device) | counted._asdict()
    if ab and ab in counted.kernels:
        without = count_packets(case, device, [*disabled, ab])
        row |= {"without": without._asdict(), "speedup": without.packets / counted.packets}
    return row


def _labels(case: Case, device: Device) -> Row:
    return {"op": case.op, "case": case.name, "device": device.name, "description": device.description}
