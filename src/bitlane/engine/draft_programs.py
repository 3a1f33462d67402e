"""The programs that drafting adds to a model's own.

- *Follow* takes the rows of any step into the drafter's caches.
- *Draft* is a pass of the drafter. It reads its tokens from the target's batch, and leaves its drafts there.
- *Replay* takes the recurrent states back to the last accepted row. A step with drafts leaves the state before it
  alone, and its program keeps what the recurrences read in a log. So a replay is only those ops, on shorter spans.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from bitlane import ops
from bitlane.engine import sizes
from bitlane.engine.budget import Budget
from bitlane.engine.drafters import Drafter, Network
from bitlane.engine.drafters.base import Pass
from bitlane.engine.programs import Kind, Programs, Stage, start_of, write_words
from bitlane.engine.settings import Settings
from bitlane.graph import Placer
from bitlane.models.decoder import Decoder
from bitlane.models.parameters import Use
from bitlane.ops import Batch, Family, Node
from bitlane.ops.batch import Span
from bitlane.ops.node import Recurrence
from bitlane.ops.sample import Draw, encode_draws
from bitlane.ops.take import NOWHERE
from bitlane.tensor import F32, I32, Array, Buffer, Role, Tensor, round_up


class DraftPrograms(Programs):
    def __init__(
        self, decoder: Decoder, budget: Budget, settings: Settings, placer: Placer, drafter: Drafter, length: int
    ) -> None:
        """Drafts are at most `length` long."""
        self.length = length
        self.network = network = drafter if isinstance(drafter, Network) else None
        self.block = network.rows_for(length) if network else 1  # the rows of a sequence in a pass
        self.most_drafting = budget.decode_rows // max(2, self.block)  # sequences in a step
        self._counts = sizes.decode_sizes(self.most_drafting)
        self._stages = [Stage.MAIN, Stage.FOLLOW] if network else [Stage.MAIN]  # of a step
        self._logs: dict[tuple[Stage, int], Buffer] = {}
        self._logged: dict[Kind, list[Node]] = {}
        super().__init__(decoder, budget, settings, placer)
        self._tokens = start_of(self.batch_port, (budget.decode_rows,))
        if network:
            depth, rows, zeros = len(decoder.layers), self.most_drafting * self.block, self.last.zeros
            self.taps = {
                i: self.stream if i == depth else zeros(self.stream.shape, F32, Role.PORT) for i in network.taps
            }
            self._pass_port = zeros((self._pass_size(self.most_drafting),), I32, Role.PORT)
            self._whole_port = zeros((self._whole_size(self.most_drafting),), I32, Role.PORT)
            self._confidences = zeros((self.most_drafting, length), F32, Role.PORT)
            self._draws = self.last.upload(np.frombuffer(encode_draws([Draw()] * rows), I32), Role.PORT)
            self._passes = {count: self._pass(count) for count in self._counts}

    def kinds(self) -> Iterator[Kind]:
        for kind in super().kinds():
            yield kind
            if kind.family and self.network:
                yield kind._replace(stage=Stage.FOLLOW)
            if kind.family is Family.DECODE and kind.rows > 1 and self._budget.has(Use.STATE):
                yield kind._replace(stage=Stage.REPLAY)
        if self.network:
            yield from (Kind(Family.DECODE, count, Stage.DRAFT) for count in reversed(self._counts))

    def samples(self) -> list[Kind]:
        stages = (Stage.FOLLOW, Stage.DRAFT) if self.network else ()
        return [*super().samples(), *(Kind(Family.DECODE, 1, stage) for stage in stages)]

    def nodes(self, kind: Kind) -> list[Node]:
        if kind.stage is Stage.REPLAY:
            parts = [kind._replace(stage=stage) for stage in self._stages]
            for part in parts:
                if part not in self._logged:
                    self.nodes(part)
            return [node for part in parts for node in self._logged[part]]
        nodes = super().nodes(kind)
        if kind.family is Family.DECODE and kind.stage in self._stages:
            self._logged[kind] = [node for node in nodes if isinstance(node, Recurrence)]
            self._log(kind, self._logged[kind])
        return nodes

    def _log(self, kind: Kind, recurrences: Sequence[Node]) -> None:
        """Programs of all sizes share one log, as only the latest step is ever replayed."""
        inputs = {operand.buffer: node for node in recurrences for operand in node.reads()}
        transient = [(buffer, node) for buffer, node in inputs.items() if buffer.role is Role.TRANSIENT]
        for index, (buffer, node) in enumerate(transient):
            if (log := self._logs.get((kind.stage, index))) is None or log.nbytes < buffer.nbytes:
                device = self._placer.home(node) or self.last
                nbytes = buffer.nbytes // kind.rows * self._budget.decode_rows
                log = self._logs[kind.stage, index] = device.allocate(nbytes, Role.PORT)
            buffer.back_with(replace(log, nbytes=buffer.nbytes))

    def _trace(self, kind: Kind) -> None:
        if not self.network or kind.stage in (Stage.MAIN, Stage.TAIL):
            super()._trace(kind)
        elif kind.stage is Stage.FOLLOW:
            streams = [start_of(self.taps[layer], (kind.rows, self.stream.shape[1])) for layer in self.network.taps]
            self.network.follow(streams, self.batch(kind._replace(stage=Stage.MAIN)))
        else:
            sources, destinations, batch, whole = self._passes[kind.rows]
            rows = Pass(ops.take(self._tokens, sources, batch.tokens), batch, whole, self._draws)
            tokens, confidences = self.network.propose(rows)
            ops.take(ops.reshape(tokens, tokens.size), destinations, self._tokens, self._tokens)
            if confidences and self._settings.draft_confidence:
                ops.copy(confidences, start_of(self._confidences, confidences.shape))

    # ---- A pass's port holds where its tokens come from, which of its results go where, and then its batch.

    def _header_size(self, count: int) -> int:
        return round_up(count * self.block + self._budget.decode_rows, 4)

    def _pass_size(self, count: int) -> int:
        return self._header_size(count) + Batch.size(count * self.block, count, count * self.table_size)

    def _whole_size(self, count: int) -> int:
        return Batch.size(count * self.block, count * self.block, count * self.table_size)

    def _pass(self, count: int) -> tuple[Tensor, Tensor, Batch, Batch]:
        rows, port = count * self.block, start_of(self._pass_port, (self._pass_size(count),))
        batch = Batch(port[self._header_size(count) :], rows, count, Family.DECODE)
        whole = Batch(start_of(self._whole_port, (self._whole_size(count),)), rows, rows, Family.DECODE)
        return port[:rows], port[rows:][: self._budget.decode_rows], batch, whole

    def draft(self, spans: Sequence[Span]) -> None:
        """Starts filling in the tokens of these spans, which are the first of the batch that was written last."""
        assert self.network
        count, block, is_block = sizes.padded(len(spans), self._counts), self.block, self.network.is_block
        *_, batch, whole = self._passes[count]
        if is_block:
            ends = [Span(span.position + block - 1, 1, span.pages) for span in spans for _ in range(block)]
            write_words(self.last, self._whole_port, whole.encode([0] * len(ends), ends))
        results = self._confidences.shape[1] if is_block else 1  # of a sequence, in a pass
        for done in range(0, max(span.length for span in spans) - 1, results):
            header, own, first = [NOWHERE] * self._header_size(count), [], 0
            for index, (position, length, pages, source, target, *_) in enumerate(spans):
                if (wanted := min(results, length - 1 - done)) > 0:
                    header[index * block] = first + done
                    start = count * block + first + done + 1
                    header[start : start + wanted] = range(index * results, index * results + wanted)
                own.append(Span(position + done, block, pages, target if done else source, target))
                first += length
            words = batch.encode([self.network.filler] * (len(spans) * block), own)
            write_words(self.last, self._pass_port, header + words)
            self[Kind(Family.DECODE, count, Stage.DRAFT)].run()

    def confidences(self, count: int) -> Array:
        """Waits for those of the latest pass, as logits."""
        return self.last.download(self._confidences[:count])
