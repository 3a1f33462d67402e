"""A dense destination of short rows, built from whole vectors. The kernel's header explains taps and periods."""

import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bitlane.backends.copies import MISFITS, Route
from bitlane.backends.cpu.copies.arguments import LEAST_BYTES_PER_TASK
from bitlane.backends.cpu.copies.general import plan_general
from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.kernel import Refusal, unless
from bitlane.backends.steps import Argument
from bitlane.tensor import Tensor, ceil_div
from bitlane.tensor.moves import Move, Path, ShortRows, Stage

LEAST_PERIODS = 32
MOST_TAPS_PER_WORD = 1.0


class Tap(NamedTuple):
    window: Tensor  # (planes, periods), at each window's first byte
    picks: list[int]
    ends_vector: bool


class Pattern:
    def __init__(self, rows: ShortRows, cpu: Cpu) -> None:
        self.to, self.columns = rows
        self.window, self.permutes = 64 if cpu.isa == "avx512" else 16, cpu.isa != "portable"
        row_bytes = len(self.columns) * self.to.itemsize
        self.period_bytes = math.lcm(row_bytes, self.window)
        self.period_rows = self.period_bytes // row_bytes
        self.periods = self.to.shape[1] // self.period_rows

    def taps(self) -> Iterator[Tap]:
        for first in range(0, self.period_bytes, self.window):
            yield from self._taps_of_vector(first)

    def _taps_of_vector(self, first: int) -> Iterator[Tap]:
        wanted = []  # (offset in its buffer, place in the vector, column) of each byte
        for place in range(self.window):
            element, byte = divmod(first + place, self.to.itemsize)
            row, index = divmod(element, len(self.columns))
            column = self.columns[index]
            wanted.append((column.offset + row * column.strides[1] + byte, place, column))
        wanted.sort(key=lambda entry: entry[:2])
        while wanted:
            lowest, its_place, source = wanted[0]
            start = lowest if self.permutes else lowest - its_place
            picks = [-1] * self.window
            for offset, place, column in wanted:
                in_reach = offset - start < self.window if self.permutes else offset - start == place
                if in_reach and (column.buffer, column.strides) == (source.buffer, source.strides):
                    picks[place] = offset - start
            wanted = [entry for entry in wanted if picks[entry[1]] < 0]
            window = source[:, :: self.period_rows]
            yield Tap(window.restrided(window.shape, window.strides, start - source.offset), picks, not wanted)

    def safe_periods(self, taps: Sequence[Tap]) -> range:
        """Those whose windows all stay inside their buffers."""
        first, stop = 0, self.periods
        for window in (tap.window for tap in taps):
            low, high = window[:, 0].span
            room_below, room_above = low, window.buffer.nbytes - (high - window.itemsize + self.window)
            advance = window.strides[1]
            behind, ahead = (room_below, room_above) if advance > 0 else (room_above, room_below)
            if advance:
                first, stop = max(first, ceil_div(-behind, abs(advance))), min(stop, ahead // abs(advance) + 1)
            elif min(behind, ahead) < 0:
                return range(0)
        return range(first, stop)


def _take(stage: Stage, cpu: Cpu) -> Sequence[Move] | Refusal:
    if not stage.short_rows:
        return Refusal(MISFITS[Path.SHORT_ROWS])
    pattern = Pattern(stage.short_rows, cpu)
    if pattern.periods < LEAST_PERIODS:
        return Refusal("there are too few rows to repay a pattern")
    taps = list(pattern.taps())
    words = pattern.period_bytes // math.gcd(*(move.word for move in stage.moves))
    return (
        unless(len(taps) < MOST_TAPS_PER_WORD * words, "a vector load would bring only one word")
        or unless(len(pattern.safe_periods(taps)) >= pattern.periods // 2, "vector loads would pass an input's end")
        or stage.moves
    )


def _plan(stage: Stage, cpu: Cpu) -> list[Call]:
    assert stage.short_rows
    pattern, (to, columns) = Pattern(stage.short_rows, cpu), stage.short_rows
    taps = list(pattern.taps())
    periods = pattern.safe_periods(taps)
    first, stop = periods.start * pattern.period_rows, periods.stop * pattern.period_rows
    table: list[Argument] = [
        (window[:, periods.start], window.strides, ends_vector, _as_words(picks)) for window, picks, ends_vector in taps
    ]
    geometry = (to.strides[0], to.shape[0], len(periods), pattern.period_bytes)
    tasks = cpu.tasks(to.nbytes, LEAST_BYTES_PER_TASK)
    edges = [
        Move.between(to[:, rows, index], column[:, rows])
        for rows in (slice(first), slice(stop, None))
        for index, column in enumerate(columns)
        if column[:, rows].size
    ]
    middle = call("short_rows", tasks, to[:, first], *geometry, (len(table), *table))
    return [middle, *plan_general(Stage(edges), cpu)] if edges else [middle]


def _as_words(picks: list[int]) -> tuple[int, ...]:
    return struct.unpack(f"{len(picks) // 8}Q", struct.pack(f"{len(picks)}b", *picks))


SHORT_ROWS = Route(Path.SHORT_ROWS, _take, _plan)
