"""A dense destination of short rows, built from whole vectors. The kernel's header explains taps and periods."""

import math
import struct
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from bitlane.backends.copies import MISFITS, Route
from bitlane.backends.cpu.copies.arguments import VECTOR_BYTES, tasks_for
from bitlane.backends.cpu.copies.general import plan_general
from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.kernel import Refusal, unless
from bitlane.backends.steps import Argument
from bitlane.tensor import ceil_div
from bitlane.tensor.moves import Move, Path, ShortRows, Stage

LANE_BYTES = {"avx512": 64, "avx2": 16, "neon": 16, "portable": 1}  # within which a permute moves bytes
TAP_COST = {"avx512": 2, "avx2": 1, "neon": 1, "portable": 1}  # in words of the general kernel; 64 bytes span two lines
LEAST_PERIODS, LEAST_ROWS = 32, 1000  # to repay the call that copies the edges
CACHED_PATTERNS = 256


class Column(NamedTuple):
    source: int  # columns of one buffer with the same strides have the same, and one window may serve several
    offset: int
    row_stride: int


class Tap(NamedTuple):
    source: int
    start: int  # in the source's buffer, of the first period's window
    picks: tuple[int, ...]  # as 64-bit words
    ends_vector: bool


@lru_cache(CACHED_PATTERNS)
def _taps(columns: tuple[Column, ...], itemsize: int, isa: str) -> list[Tap]:
    vector, lane = VECTOR_BYTES[isa], LANE_BYTES[isa]

    def taps_of_vector(first_byte: int) -> Iterator[Tap]:
        wanted = []  # for each byte: its source, the latest start of a window that can give it, and its place
        for place in range(vector):
            element, byte = divmod(first_byte + place, itemsize)
            row, column = element // len(columns), columns[element % len(columns)]
            wanted.append((column.source, column.offset + row * column.row_stride + byte - place // lane * lane, place))
        wanted.sort()
        while wanted:
            source, start, _ = wanted[0]
            picks = [-1] * vector
            while wanted and wanted[0][:2] < (source, start + lane):
                _, latest, place = wanted.pop(0)
                picks[place] = latest - start
            yield Tap(source, start, struct.unpack(f"{vector // 8}Q", struct.pack(f"{vector}b", *picks)), not wanted)

    period_bytes = math.lcm(len(columns) * itemsize, vector)
    return [tap for first_byte in range(0, period_bytes, vector) for tap in taps_of_vector(first_byte)]


class Pattern:
    def __init__(self, rows: ShortRows, cpu: Cpu) -> None:
        self.to, self.columns = rows
        kinds = [(column.buffer, column.strides) for column in self.columns]
        layout = (
            Column(kinds.index(kind), c.offset, c.strides[1]) for kind, c in zip(kinds, self.columns, strict=True)
        )
        self.taps = _taps(tuple(layout), self.to.itemsize, cpu.isa)
        self.period_bytes = math.lcm(self.to.strides[1], VECTOR_BYTES[cpu.isa])
        self.period_rows = self.period_bytes // self.to.strides[1]
        self.periods = self._safe_periods(VECTOR_BYTES[cpu.isa])

    def _safe_periods(self, window_bytes: int) -> range:
        """Those whose windows all stay inside their buffers."""
        planes, rows, _ = self.to.shape
        first, stop = 0, rows // self.period_rows
        for tap in self.taps:
            column = self.columns[tap.source]
            last_plane, advance = (planes - 1) * column.strides[0], self.period_rows * column.strides[1]
            below = tap.start + min(last_plane, 0)
            above = column.buffer.nbytes - (tap.start + max(last_plane, 0) + window_bytes)
            behind, ahead = (below, above) if advance > 0 else (above, below)
            if advance:
                first, stop = max(first, ceil_div(-behind, abs(advance))), min(stop, ahead // abs(advance) + 1)
            elif min(behind, ahead) < 0:
                return range(0)
        return range(first, stop)

    def argument(self, tap: Tap) -> Argument:
        column = self.columns[tap.source]
        plane_stride, advance = column.strides[0], self.period_rows * column.strides[1]
        window = column.restrided((), (), tap.start - column.offset + self.periods.start * advance)
        return (window, plane_stride, advance, tap.ends_vector, tap.picks)

    def edges(self) -> list[Move]:
        """The rows before and after the safe periods."""
        before, after = slice(self.periods.start * self.period_rows), slice(self.periods.stop * self.period_rows, None)
        return [
            Move.between(self.to[:, rows, index], column[:, rows])
            for rows in (before, after)
            if self.to[:, rows].size
            for index, column in enumerate(self.columns)
        ]


def _take(stage: Stage, cpu: Cpu) -> Sequence[Move] | Refusal:
    if not stage.short_rows:
        return Refusal(MISFITS[Path.SHORT_ROWS])
    pattern = Pattern(stage.short_rows, cpu)
    words = pattern.period_bytes // math.gcd(*(move.word for move in stage.moves))
    return (
        unless(math.prod(pattern.to.shape[:2]) >= LEAST_ROWS, "there are too few rows")
        or unless(len(pattern.periods) >= LEAST_PERIODS, "too few rows can be read with whole vectors")
        or unless(len(pattern.taps) * TAP_COST[cpu.isa] < words, "a vector load would bring too few words")
        or stage.moves
    )


def _plan(stage: Stage, cpu: Cpu) -> list[Call]:
    assert stage.short_rows
    pattern = Pattern(stage.short_rows, cpu)
    to = pattern.to[:, pattern.periods.start * pattern.period_rows :]
    geometry = (to.strides[0], to.shape[0], len(pattern.periods), pattern.period_bytes)
    taps = (len(pattern.taps), *map(pattern.argument, pattern.taps))
    middle = call("short_rows", tasks_for(pattern.to.nbytes, cpu), to, *geometry, taps)
    return [middle, *plan_general(Stage(edges), cpu)] if (edges := pattern.edges()) else [middle]


SHORT_ROWS = Route(Path.SHORT_ROWS, _take, _plan)
