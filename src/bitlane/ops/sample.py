"""sample: choose each row's next token where its logits are, so that a step need not wait for the host.

What is asked of each row comes as one int32 tensor, which kernels/common/draws.h reads: a record for each row, and then
the adjustments and masks that the records point to.
"""

import struct
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Array, Tensor, ceil_div

MAX_CANDIDATES, MAX_ADJUSTMENTS = 64, 4096  # of a row
NOT_FINITE = -1  # is chosen if a logit is NaN, or the best one is infinite
# A logit is divided by `penalty` if it is positive, and else multiplied by it. Then `bias` is added.
ADJUSTMENT = np.dtype([("token", np.int32), ("penalty", np.float32), ("bias", np.float32)])
RECORD = struct.Struct("i4f3i")
RECORD_WORDS = RECORD.size // 4


class Draw(NamedTuple):
    """The steps are: adjust, mask, top-k, top-p, min-p, and a draw at the temperature."""

    top_k: int = 1  # 0 is all
    top_p: float = 1.0
    lowest_gap: float = -np.inf  # the logarithm of min-p
    temperature: float = 1.0
    chance: float = 0.0  # the random number, from 0 to under 1
    adjustments: Array | None = None  # of ADJUSTMENT, with no token twice
    mask: Array | None = None  # int32, with a bit for each token that may be chosen

    @property
    def suits_a_kernel(self) -> bool:
        few_adjustments = self.adjustments is None or len(self.adjustments) <= MAX_ADJUSTMENTS
        return 0 < self.top_k <= MAX_CANDIDATES and few_adjustments

    def choose(self, logits: Array) -> int:
        """Adjusts `logits` in place. A tie goes to the lower id."""
        if self.adjustments is not None:
            adjust(logits, self.adjustments)
        scores = logits
        if self.mask is not None:
            allowed = np.unpackbits(self.mask.view(np.uint8), count=logits.size, bitorder="little")
            scores = logits + np.where(allowed, np.float32(0), np.float32(-np.inf))  # which keeps a NaN
        if not np.isfinite(best := scores.max()):
            return NOT_FINITE
        gaps = np.subtract(scores, best, dtype=np.float64)
        if 0 < self.top_k < gaps.size:
            ids, unsorted_mass = best_ids(gaps, self.top_k), 0.0
        else:  # only the tokens that pass min-p are worth sorting
            passing = gaps >= self.lowest_gap
            ids, unsorted_mass = _best_first(gaps, np.flatnonzero(passing)), np.exp(gaps[~passing]).sum()
        gaps = gaps[ids]
        kept = int(np.count_nonzero(gaps >= self.lowest_gap))
        if self.top_p < 1:
            mass = np.add.accumulate(np.exp(gaps))
            kept = min(kept, int(mass.searchsorted(self.top_p * (mass[-1] + unsorted_mass))) + 1)
        mass = np.add.accumulate(np.exp(gaps[:kept] / self.temperature))
        return int(ids[mass.searchsorted(self.chance * mass[-1])])


def best_ids(scores: Array, count: int) -> Array:
    place = max(0, scores.size - count)
    return _best_first(scores, np.flatnonzero(scores >= np.partition(scores, place)[place]))[:count]


def _best_first(scores: Array, ids: Array) -> Array:
    return np.asarray(ids[np.argsort(-scores[ids], kind="stable")])


def adjust(logits: Array, adjustments: Array) -> None:
    tokens, penalties, biases = (adjustments[field] for field in ("token", "penalty", "bias"))
    logits[tokens] = np.where(logits[tokens] > 0, logits[tokens] / penalties, logits[tokens] * penalties) + biases


def draws_size(rows: int, vocabulary: int) -> int:
    """The most words that the draws of so many rows take."""
    return rows * (
        RECORD_WORDS + min(vocabulary, MAX_ADJUSTMENTS) * ADJUSTMENT.itemsize // 4 + ceil_div(vocabulary, 32)
    )


def encode_draws(draws: Sequence[Draw]) -> bytes:
    return b"".join(draw_pieces(draws))


def draw_pieces(draws: Sequence[Draw]) -> list[bytes | memoryview]:
    """Not yet joined, as a step's masks take megabytes."""
    records, extras, end = [], list[bytes | memoryview](), RECORD_WORDS * len(draws)
    for top_k, top_p, lowest_gap, temperature, chance, adjustments, mask in draws:
        first_adjustment, count, mask_start = end, 0, 0
        if adjustments is not None:
            extras.append(adjustments.tobytes())
            count, end = len(adjustments), end + adjustments.nbytes // 4
        if mask is not None:
            extras.append(mask.data.cast("B"))
            mask_start, end = end, end + mask.size
        records.append(RECORD.pack(top_k, top_p, lowest_gap, temperature, chance, first_adjustment, count, mask_start))
    return [b"".join(records), *extras]


def decode_draws(words: Array, rows: int, vocabulary: int) -> Iterator[Draw]:
    for record in RECORD.iter_unpack(words[: rows * RECORD_WORDS].tobytes()):
        *options, first_adjustment, count, mask_start = record
        adjustments = np.frombuffer(words[first_adjustment:].tobytes(), ADJUSTMENT, count)
        mask = words[mask_start:][: ceil_div(vocabulary, 32)] if mask_start else None
        yield Draw(*options)._replace(adjustments=adjustments, mask=mask)


@dataclass(eq=False)
class Sample(Node):
    NAME = "sample"
    UPDATES = ("logits",)

    out: Tensor  # int32 (rows,)
    logits: Tensor  # (rows, vocabulary); the adjustments are made here, in place
    draws: Tensor  # each suits a kernel

    def define(self, host: Host) -> None:
        for row, draw in enumerate(decode_draws(host(self.draws), *self.logits.shape)):
            host(self.out)[row] = draw.choose(host(self.logits)[row])

    def bytes_moved(self) -> int:
        return self.logits.nbytes


def sample(logits: Tensor, draws: Tensor, out: Tensor) -> None:
    emit(Sample(out, logits, draws))
