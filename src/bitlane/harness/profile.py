"""The time of each node in a real prefill and decode."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from bitlane.engine import Runner
from bitlane.engine.programs import Kind
from bitlane.engine.scheduler import Step
from bitlane.errors import BitlaneError
from bitlane.graph.place import Fetch, Placed, Transfer
from bitlane.ops import Family, batch
from bitlane.ops.batch import PAGE
from bitlane.tensor import ceil_div
from bitlane.text.sampling import Sampler


@dataclass(frozen=True)
class Span:
    kernel: str
    device: str
    node: str
    bytes_moved: int
    seconds: float


def profile(runner: Runner, tokens: int, depth: int, sequences: int = 1) -> dict[str, list[Span]]:
    """Of one prompt's step and one of so many replies, after `depth` tokens, which are rounded down to whole pages."""
    random, depth = np.random.default_rng(0), depth // PAGE * PAGE
    if 0 < runner.limits.slots <= sequences:
        raise BitlaneError(f"the states of {sequences} sequences do not fit in memory together; lower -npl")
    length, limits = ceil_div(depth + tokens, PAGE), runner.limits

    def pages(slot: int, pool: int) -> list[int]:
        return [page % pool for page in range((slot - 1) * length, slot * length) if pool]

    def run(family: Family, position: int, rows: int, count: int = 1) -> list[Kind]:
        spans = [
            batch.Span(
                position,
                rows,
                pages(slot, limits.pages),
                slot * bool(position),
                slot,
                (),
                pages(slot, limits.window_pages),
            )
            for slot in range(1, count + 1)
        ]
        step, ids = Step(family, spans=spans), random.integers(runner.decoder.vocabulary, size=rows * count)
        runner.read(step, ids.tolist())
        runner.choose(range(rows - 1, rows * count, rows), [Sampler().draw(position + rows)] * count)
        return [runner.kind_of(step), *runner.programs.after(family, count)]

    def timed(kinds: list[Kind]) -> list[Span]:  # a plain run came first, and left its inputs in place
        return [_span(item, seconds) for kind in kinds for item, seconds in runner.programs[kind].run_timed()]

    for position in range(0, depth, runner.micro_batch):
        run(Family.PREFILL, position, min(runner.micro_batch, depth - position))
    return {
        "prefill": timed(run(Family.PREFILL, depth, min(tokens, runner.micro_batch))),
        "decode": timed(run(Family.DECODE, depth, 1, sequences)),
    }


def _span(item: Placed | Transfer, seconds: float) -> Span:
    if isinstance(item, Transfer):
        return Span(
            "stream" if isinstance(item, Fetch) else "transfer",
            item.device.name,
            f"from {item.source_device}",
            item.source.nbytes,
            seconds,
        )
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
