"""Timing cases with cold operands, and measuring a device's bandwidth."""

import math
import statistics
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import islice
from typing import NamedTuple

import numpy as np

from bitlane.backends import Device
from bitlane.backends.host import largest_cache_bytes
from bitlane.backends.steps import Executable, Location
from bitlane.errors import BitlaneError
from bitlane.harness.case import Case, Inputs
from bitlane.harness.check import check, link
from bitlane.tensor import U8, Array, Role, ceil_div

# Operands rotate through this many bytes, which is several times any cache, in at most MAX_COPIES sets.
CPU_ROTATION, GPU_ROTATION, MAX_COPIES = max(120e6, 4 * largest_cache_bytes()), 400e6, 1024
LEAST_GPU_CALLS = 48  # to a run, so that starting it and waiting for it do not show
WARM_UPS, LEAST_RUNS, MOST_RUNS, ENOUGH_SECONDS = 1, 5, 21, 0.2
MOST_RUNS_A_TURN, SECONDS_A_TURN = 7, 0.05
STREAM_BYTES, STREAM_CHUNK, STREAM_RUNS = 1 << 30, 1 << 24, 2


def seconds_of_runs(run: Callable[[], object], device: Device, count: int = 0) -> list[float]:
    """Exactly `count` runs if that is given; else a warm-up that is left out, and then as many as are worth it."""
    times: list[float] = []
    while len(times) < (count or WARM_UPS + (MOST_RUNS if sum(times[WARM_UPS:]) < ENOUGH_SECONDS else LEAST_RUNS)):
        start = time.perf_counter()
        run()
        device.synchronize()
        times.append(time.perf_counter() - start)
    return times if count else times[WARM_UPS:]


class Bandwidth:
    """A device's best streaming read of a gibibyte, in bytes a second.

    A shared machine's drifts by a third within minutes, so `sample` is called beside each timing that it is to judge.
    """

    def __init__(self, device: Device) -> None:
        self._device, self._source = device, device.zeros((STREAM_BYTES,), U8, Role.PORT)
        steps, self._sums = device.stream_read(self._source)
        words = np.random.default_rng(0).integers(2**32, size=STREAM_CHUNK // 4, dtype=np.uint32)
        for offset in range(0, STREAM_BYTES, STREAM_CHUNK):
            device.write(self._source.buffer.address + offset, words)
        self._sum = int(words.sum()) * (STREAM_BYTES // STREAM_CHUNK)
        self._passes = 4 if device.is_gpu else 1  # one pass on a GPU is short enough for the launch to show
        ways = [device.link([step] * self._passes, lambda b: Location(b.address), replayed=True) for step in steps]
        self.best, self._way = max(((self._rate(way), way) for way in ways), key=lambda pair: pair[0])
        self.sample()

    def sample(self) -> float:
        """The best so far."""
        self.best = max(self.best, self._rate(self._way))
        return self.best

    def _rate(self, way: Executable) -> float:
        seconds = min(seconds_of_runs(lambda: way.run((), None), self._device, STREAM_RUNS))
        if (int(self._device.download(self._sums).sum()) - self._sum) % 2**32:
            raise BitlaneError(f"{self._device} read wrong bytes while its bandwidth was measured")
        return STREAM_BYTES * self._passes / seconds


class Rotation(NamedTuple):
    """A run makes `passes` over `copies` sets of operands."""

    copies: int
    passes: int

    @staticmethod
    def cold(bytes_moved: int, device: Device) -> "Rotation":
        copies = int(min(MAX_COPIES, max(2, (GPU_ROTATION if device.is_gpu else CPU_ROTATION) // max(bytes_moved, 1))))
        return Rotation(copies, ceil_div(LEAST_GPU_CALLS, copies) if device.is_gpu else 1)

    @property
    def calls(self) -> int:
        return self.copies * self.passes


@dataclass(frozen=True)
class Timed:
    """One way to do an op, ready to run it `calls` times over."""

    run: Callable[[], object]
    calls: int
    bytes_moved: int = 0  # by one call
    kernels: tuple[str, ...] = ()

    def measure(self, device: Device) -> float:
        """The median seconds of one call."""
        return statistics.median(seconds_of_runs(self.run, device)) / self.calls


def prepare(case: Case, device: Device, disabled: Collection[str] = (), ab: str | None = None) -> list[Timed]:
    """A case, checked against the definitions; and if the kernel `ab` runs it, the same operands without that."""
    drawn: list[Array] = []
    variants, outcomes = [disabled], [check(case, device, disabled, drawn)]
    if ab and ab in outcomes[0].kernels:
        variants.append([*disabled, ab])
        outcomes.append(check(case, device, variants[1], drawn))
    for outcome in outcomes:
        if outcome.status != "OK":
            raise BitlaneError(f"{case}: {outcome.status}: {outcome.detail}")
    nodes = Inputs(device, drawn).build(case)
    moved = sum(node.bytes_moved() for node in nodes)
    rotation = Rotation.cold(moved, device)
    for _ in range(rotation.copies - 1):
        nodes += Inputs(device, drawn).build(case)
    return [
        Timed(link(nodes * rotation.passes, device, variant).run, rotation.calls, moved, outcome.kernels)
        for outcome, variant in zip(outcomes, variants, strict=True)
    ]


def abba(rivals: Sequence[Timed], device: Device, rounds: int) -> list[list[float]]:
    """Each rival's seconds a call in each round. They take turns as A, B, B, A, so that a drift cancels."""

    def take_turns(order: Sequence[int], runs: Sequence[int]) -> list[float]:
        schedule = [rivals[rival].run for rival in order for _ in range(runs[rival])]
        pending = iter(schedule)
        times = iter(seconds_of_runs(lambda: next(pending)(), device, len(schedule)))
        return [statistics.median(islice(times, runs[rival])) for rival in order]

    forward = range(len(rivals))
    warm_ups = take_turns(forward, [1] * len(rivals))
    runs = [min(MOST_RUNS_A_TURN, math.ceil(SECONDS_A_TURN / seconds)) for seconds in warm_ups]
    turns = np.reshape(take_turns([*forward, *reversed(forward)] * rounds, runs), (rounds, 2, -1))
    means = (turns[:, 0] + turns[:, 1, ::-1]) / 2
    return [(means[:, index] / rival.calls).tolist() for index, rival in enumerate(rivals)]


class Ratio(NamedTuple):
    """Of two rivals' times, over the rounds."""

    median: float
    low: float
    high: float

    @staticmethod
    def of(numerators: Sequence[float], denominators: Sequence[float]) -> "Ratio":
        ratios = [a / b for a, b in zip(numerators, denominators, strict=True)]
        return Ratio(statistics.median(ratios), min(ratios), max(ratios))
