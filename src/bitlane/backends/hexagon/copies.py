"""Concat and copy on the DSP: the copy planner's moves as kernels/hexagon/copies.h takes them."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum

from bitlane.backends.copies import MISFITS, Route, copy_kernels, take_all, take_path
from bitlane.backends.device import Device
from bitlane.backends.hexagon.emulator import VTCM_BYTES, WORD_BYTES
from bitlane.backends.kernel import Refusal, unless
from bitlane.backends.steps import Argument, Step
from bitlane.tensor import BF16, F16, F32, I32, Tensor, ceil_div, round_up
from bitlane.tensor.moves import SHORT_ROW, Axis, Move, Path, Stage

MOST_AXES = 8
WIDEST_WORD = 8  # of a scalar load
VECTOR_BYTES, VECTOR_WORDS = 128, 32
TYPES = (F32, F16, BF16, I32)  # in the order of BlType
# Columns this close share a span, and rows this close are fetched with their gaps.
SPAN_BYTES = 64
MOST_2D_STRIDE = 0xFFFF


class Entry(IntEnum):
    """In the order of kernels/hexagon/emulator/main.c."""

    DMA_COPY = 0
    GENERAL_COPY = 1
    CONVERT = 2
    SHORT_ROWS = 3


def _step(entry: Entry, *arguments: Argument) -> Step:
    return Step(arguments=(entry, *arguments))


def _pieces(stage: Stage) -> list[Move]:
    return [piece for move in stage.moves for piece in move.pieces(MOST_AXES)]


def _move(move: Move, word: int) -> Argument:
    axes = move.axes(word)
    return move.to, move.source, *axes, *[Axis(1, 0, 0)] * (MOST_AXES - len(axes))


def _plan_dma(stage: Stage, device: Device) -> list[Step]:
    return [_step(Entry.DMA_COPY, _move(move, word=1)) for move in _pieces(stage)]


def _general_step(move: Move) -> Step:
    if move.converts:
        types = TYPES.index(move.to.dtype), TYPES.index(move.source.dtype)
        return _step(Entry.CONVERT, _move(move, move.to.itemsize), *types)
    word = min(move.aligned_word, WIDEST_WORD)
    return _step(Entry.GENERAL_COPY, _move(move, word), word)


def _plan_general(stage: Stage, device: Device) -> list[Step]:
    return [_general_step(move) for move in _pieces(stage)]


@dataclass
class _Span:
    """Neighbouring source columns, which one DMA descriptor brings into VTCM."""

    first: Tensor  # (planes, rows)
    width: int = WORD_BYTES
    start: int = 0  # in an input buffer

    @property
    def pitch(self) -> int:
        """From row to row in VTCM."""
        stride = self.first.strides[1]
        return stride if stride <= SPAN_BYTES else self.width

    def reaches(self, column: Tensor) -> bool:
        alike = column.buffer is self.first.buffer and column.strides == self.first.strides
        return alike and 0 <= column.offset - self.first.offset < SPAN_BYTES


def _spans(columns: Sequence[Tensor]) -> tuple[list[_Span], dict[Tensor, _Span]]:
    """And the span of each column."""
    spans: list[_Span] = []
    span_of = {}
    for column in sorted(columns, key=lambda column: column.offset):
        span = next((span for span in spans if span.reaches(column)), None)
        if span is None:
            spans.append(span := _Span(column))
        span.width = column.offset - span.first.offset + WORD_BYTES
        span_of[column] = span
    return spans, span_of


def _take_short_rows(stage: Stage, device: Device) -> Sequence[Move] | Refusal:
    if not stage.short_rows:
        return Refusal(MISFITS[Path.SHORT_ROWS])
    to, columns = stage.short_rows
    return (
        unless(to.itemsize == WORD_BYTES, "the elements are not 32-bit words")
        or unless(to.shape[1] >= VECTOR_WORDS, "too few rows to repay a table of offsets")
        or unless(all(c[..., None].row_alignment >= WORD_BYTES for c in columns), "a source is not aligned")
        or unless(all(0 <= c.strides[1] <= MOST_2D_STRIDE for c in columns), "a stride does not fit a DMA descriptor")
        or stage.moves
    )


def _plan_short_rows(stage: Stage, device: Device) -> list[Step]:
    assert stage.short_rows
    to, columns = stage.short_rows
    _, rows, width = to.shape
    spans, span_of = _spans(columns)

    # A chunk's input and output get half of VTCM, less what padding the spans may take. Chunks are of even size.
    room = VTCM_BYTES // 2 - len(spans) * (SPAN_BYTES + VECTOR_BYTES)
    most_rows = room // (sum(span.pitch for span in spans) + width * WORD_BYTES) // VECTOR_WORDS * VECTOR_WORDS
    chunk_rows = round_up(ceil_div(rows, ceil_div(rows, most_rows)), VECTOR_WORDS)
    input_bytes = 0
    for span in spans:
        span.start = input_bytes
        input_bytes += round_up((chunk_rows - 1) * span.pitch + span.width, VECTOR_BYTES)

    fetches: list[Argument] = [(s.first, *s.first.strides, s.width, s.start, s.pitch) for s in spans]
    fetches += [(None, 0, 0, 0, 0, 0)] * (SHORT_ROW - len(spans))
    places = [(span_of[c].start + c.offset - span_of[c].first.offset, span_of[c].pitch) for c in columns]
    places += [(0, 0)] * (SHORT_ROW - len(columns))
    sizes = *to.shape, chunk_rows, input_bytes, len(spans)
    return [_step(Entry.SHORT_ROWS, to, to.strides[0], *sizes, *fetches, *places)]


KERNELS = copy_kernels(
    Route(Path.SHORT_ROWS, _take_short_rows, _plan_short_rows),
    *(Route(path, take_path(path), _plan_dma) for path in (Path.BLOCK, Path.ROWS)),
    Route(Path.GENERAL, take_all, _plan_general),
)
