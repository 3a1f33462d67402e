"""Timing cases with cold operands, and measuring a device's bandwidth."""

import statistics
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import numpy as np

from bitlane.backends import Device
from bitlane.backends.steps import Location
from bitlane.errors import BitlaneError
from bitlane.harness.case import Case, Inputs
from bitlane.harness.check import check, link
from bitlane.tensor import U8, Array, Role

# Operands rotate through this many bytes, which is several times any cache, in at most MAX_COPIES sets.
CPU_ROTATION, GPU_ROTATION, MAX_COPIES = 120e6, 400e6, 256
WARM_UPS, LEAST_RUNS, MOST_RUNS, ENOUGH_SECONDS = 1, 5, 21, 0.2
STREAM_BYTES, STREAM_CHUNK = 1 << 30, 1 << 24


def seconds_of_runs(run: Callable[[], object], device: Device) -> list[float]:
    times: list[float] = []
    while len(times) < WARM_UPS + (MOST_RUNS if sum(times[WARM_UPS:]) < ENOUGH_SECONDS else LEAST_RUNS):
        start = time.perf_counter()
        run()
        device.synchronize()
        times.append(time.perf_counter() - start)
    return times[WARM_UPS:]


def measure_bandwidth(device: Device) -> float:
    """The best streaming read of a gibibyte, in bytes a second."""
    source = device.zeros((STREAM_BYTES,), U8, Role.PORT)
    step, sums = device.stream_read(source)
    words = np.random.default_rng(0).integers(2**32, size=STREAM_CHUNK // 4, dtype=np.uint32)
    for offset in range(0, STREAM_BYTES, STREAM_CHUNK):
        device.write(source.buffer.address + offset, words)
    passes = 4 if device.is_gpu else 1  # one pass on a GPU is short enough for the launch to show
    executable = device.link([step] * passes, lambda buffer: Location(buffer.address), replayed=True)
    best = min(seconds_of_runs(lambda: executable.run((), None), device))
    if (int(device.download(sums).sum()) - int(words.sum()) * (STREAM_BYTES // STREAM_CHUNK)) % 2**32:
        raise BitlaneError(f"{device} read wrong bytes while its bandwidth was measured")
    return STREAM_BYTES * passes / best


@dataclass(frozen=True)
class Timed:
    """A case that gave the right result, linked over many sets of operands."""

    kernels: tuple[str, ...]
    bytes_moved: int
    measure: Callable[[], float]  # the median seconds of one call


def prepare(case: Case, device: Device, variants: Sequence[Collection[str]] = ((),)) -> list[Timed]:
    """One for each set of disabled kernels, all on the same operands."""
    drawn: list[Array] = []
    outcomes = [check(case, device, disabled, drawn) for disabled in variants]
    for outcome in outcomes:
        if outcome.status != "OK":
            raise BitlaneError(f"{case}: {outcome.status}: {outcome.detail}")
    nodes = Inputs(device, drawn).build(case)
    moved = sum(node.bytes_moved() for node in nodes)
    copies = int(min(MAX_COPIES, max(2, (GPU_ROTATION if device.is_gpu else CPU_ROTATION) // max(moved, 1))))
    for _ in range(copies - 1):
        nodes += Inputs(device, drawn).build(case)

    def timer(disabled: Collection[str]) -> Callable[[], float]:
        program = link(nodes, device, disabled)
        return lambda: statistics.median(seconds_of_runs(program.run, device)) / copies

    return [
        Timed(outcome.kernels, moved, timer(disabled)) for outcome, disabled in zip(outcomes, variants, strict=True)
    ]


def abba(a: Callable[[], float], b: Callable[[], float], rounds: int = 3) -> tuple[list[float], list[float]]:
    """Each round's mean for both, measured in the order A, B, B, A so that a drift cancels."""
    measured = [(a(), b(), b(), a()) for _ in range(rounds)]
    return [(m[0] + m[3]) / 2 for m in measured], [(m[1] + m[2]) / 2 for m in measured]
