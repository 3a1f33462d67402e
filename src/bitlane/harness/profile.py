"""The time of each node in a real prefill and decode."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from bitlane.engine import Runner
from bitlane.graph.place import Placed, Transfer
from bitlane.harness.bench import read_random


@dataclass(frozen=True)
class Span:
    kernel: str
    device: str
    node: str
    bytes_moved: int
    seconds: float


def profile(runner: Runner, tokens: int) -> list[Span]:
    """Of one batch after the latest snapshot. A plain run comes first, which leaves its inputs in place."""
    read_random(runner, [tokens], runner.snapshots.restore_latest())
    runner.snapshots.restore_latest()
    return [_span(item, seconds) for item, seconds in runner.program(tokens).run_timed()]


def _span(item: Placed | Transfer, seconds: float) -> Span:
    if isinstance(item, Transfer):
        return Span("transfer", item.device.name, f"from {item.source_device}", item.source.nbytes, seconds)
    return Span(item.kernel.name, item.device.name, str(item.node), item.node.bytes_moved(), seconds)


def by_kernel(spans: Sequence[Span]) -> list[dict[str, Any]]:
    """The slowest first."""
    groups = defaultdict(list)
    for span in spans:
        groups[span.kernel, span.device].append(span)
    total, rows = sum(span.seconds for span in spans), list[dict[str, Any]]()
    for (kernel, device), calls in groups.items():
        seconds, moved = sum(span.seconds for span in calls), sum(span.bytes_moved for span in calls)
        figures = {"ms": seconds * 1e3, "share": seconds / total, "GBps": moved / seconds / 1e9}
        rows.append({"kernel": kernel, "device": device, "calls": len(calls), **figures})
    return sorted(rows, key=lambda row: -row["ms"])


def trace_events(phases: Mapping[str, Sequence[Span]]) -> dict[str, Any]:
    """In the Trace Event format, which Perfetto opens. The spans are laid end to end, a track for each phase."""
    events: list[dict[str, Any]] = []
    clock = 0.0
    for track, (phase, spans) in enumerate(phases.items(), start=1):
        place = {"pid": 1, "tid": track}
        events.append({"ph": "M", "name": "thread_name", "args": {"name": phase}, **place})
        for span in spans:
            timing = {"ts": round(clock, 3), "dur": round(span.seconds * 1e6, 3)}
            details = {"node": span.node, "device": span.device, "bytes": span.bytes_moved}
            events.append({"ph": "X", "name": span.kernel, "args": details, **timing, **place})
            clock += timing["dur"]
    return {"traceEvents": events}
