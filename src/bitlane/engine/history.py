"""The tokens that a model has read, and getting from them to another prompt with the least work."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from bitlane.engine import buckets
from bitlane.engine.runner import Runner
from bitlane.engine.snapshots import SPACING, SPAN
from bitlane.errors import OutOfMemory
from bitlane.progress import track
from bitlane.tensor import F32, Array

# Resuming batches a prompt differently, which can change a sampled token. A shorter prefix is not worth that.
LEAST_RESUMED = 256


class History:
    """Every method may be cut short by Ctrl-C at any point, and leaves the next call a state that it can use."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner
        self._tokens: list[int] = []
        self._intact = True  # the recurrent state is the one after `_tokens`
        self.tokens_read = 0  # ever

    def logits(self, tokens: Sequence[int]) -> Array:
        """Of every token, from a fresh state."""
        shape, host = (len(tokens), self._runner.decoder.vocabulary), self._runner.budget.host
        if (needed := math.prod(shape) * F32.itemsize) > (free := host.free_memory()):
            raise OutOfMemory(host.name, needed, free, "ask for the logits of fewer tokens")
        logits = np.empty(shape, F32)
        self._rewind(0)
        for start, end in self._batches(list(buckets.cut(len(tokens), self._runner.all_logits_batch)), all_logits=True):
            self._read(tokens[start:end], all_logits=True)
            self._runner.read_all_logits(logits[start:end])
        if not np.isfinite(logits[-1:]).all():
            self.purge()
        return logits

    def advance_to(self, tokens: Sequence[int]) -> None:
        """Resume from the longest prefix that can be had, and start on the logits after `tokens`.

        The last token is a batch of its own, after a snapshot. So a long prompt, repeated, costs one token and
        gives the same bits as it did before.
        """
        pairs = enumerate(zip(self._tokens, tokens[:-1], strict=False))
        shared = next((i for i, (old, new) in pairs if old != new), min(len(self._tokens), len(tokens) - 1))
        self._rewind(shared if shared >= LEAST_RESUMED else 0)
        for start, end in self._batches(self._sizes(len(tokens) - 1 - len(self._tokens))):
            self._read(tokens[start:end])
            self._runner.snapshots.take(end)
            self._runner.wait()  # so that the bar is true, and Ctrl-C leaves little in the queue
        self.append(tokens[-1])

    def append(self, token: int) -> None:
        snapshots = self._runner.snapshots
        if len(self._tokens) - snapshots.latest >= SPACING:
            snapshots.take(len(self._tokens))
        self._read([token])

    def purge(self) -> None:
        """After a NaN. Attention weighs the cache just past the position by zero, which would not hide one."""
        self._rewind(0)
        self._runner.clear_caches()

    def _sizes(self, tokens: int) -> list[int]:
        """Near the end of a prompt, a recurrent model must stop often enough for its snapshots."""
        micro_batch = self._runner.micro_batch
        if not self._runner.states:
            return list(buckets.cut(tokens, micro_batch))
        distant = max(0, tokens - SPAN) // micro_batch
        near = buckets.cut(tokens - distant * micro_batch, buckets.largest_within(SPACING, micro_batch))
        return [*[micro_batch] * distant, *near]

    def _batches(self, sizes: list[int], all_logits: bool = False) -> Iterator[tuple[int, int]]:
        for size in set(sizes):  # strict mode must refuse before anything runs
            self._runner.program(size, all_logits)
        for size in track(sizes, "Reading the prompt"):
            yield len(self._tokens), len(self._tokens) + size

    def _read(self, tokens: Sequence[int], all_logits: bool = False) -> None:
        self._intact = False
        self._runner.start(tokens, len(self._tokens), all_logits)
        self._tokens += tokens
        self.tokens_read += len(tokens)
        self._intact = True

    def _rewind(self, length: int) -> None:
        """To at most `length` tokens. A cache needs no undoing: what lies past the position is masked."""
        if self._intact and length == len(self._tokens):
            return
        self._intact = False
        self._runner.snapshots.forget_after(length)
        del self._tokens[self._runner.snapshots.restore_latest() if self._runner.states else length :]
        self._intact = True
