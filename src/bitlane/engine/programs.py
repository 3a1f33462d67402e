"""A model's programs, and the ports through which they take and give their data.

A step is two programs. The *body* takes a batch through the layers, and leaves its rows in the stream. The *head* picks
rows from there, and makes their logits and their next tokens.

Where a model's last layers keep nothing of a row, a prompt's body stops before them. A third program, the *tail*, takes
only the picked rows through those, as decode would.
"""

import logging
import struct
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from enum import Enum, auto
from itertools import accumulate, chain
from typing import NamedTuple

import numpy as np

from bitlane import ops
from bitlane.backends import Device
from bitlane.engine import sizes
from bitlane.engine.budget import Budget
from bitlane.engine.settings import Settings
from bitlane.graph import Arenas, Placer, Plan, Program, fuse
from bitlane.models.decoder import Decoder
from bitlane.models.parameters import Use
from bitlane.ops import Batch, Family, Node
from bitlane.ops.batch import PAGE, Span
from bitlane.ops.sample import draws_size
from bitlane.tensor import F32, I32, U8, Role, Shape, Tensor, ceil_div

log = logging.getLogger("bitlane")


class Stage(Enum):
    MAIN = auto()
    TAIL = auto()  # of a head's size
    # These are explained in draft_programs.py.
    FOLLOW = auto()
    DRAFT = auto()
    REPLAY = auto()


class Kind(NamedTuple):
    family: Family | None  # of a body; None for a head
    rows: int
    stage: Stage = Stage.MAIN


class Programs:
    """Each is built at its first use, unless `build_all` came first."""

    def __init__(self, decoder: Decoder, budget: Budget, settings: Settings, placer: Placer) -> None:
        self._decoder, self._budget, self._settings, self._placer = decoder, budget, settings, placer
        self.first, self.last = budget.device_of(budget.needs[0]), budget.device_of(budget.needs[-1])
        self.sizes: dict[Family | None, list[int]] = {
            Family.PREFILL: sizes.prefill_sizes(min(budget.micro_batch, budget.pages * PAGE), gpu=self.last.is_gpu),
            Family.DECODE: sizes.decode_sizes(budget.decode_rows),
            None: sizes.decode_sizes(budget.logit_rows),
        }
        self._built: dict[Kind, Program] = {}
        self._unplanned: dict[Kind, list[Node]] = {}
        self._arenas, self._warned = Arenas(), False

        # A drafter may look a block past the context.
        self.table_size = (ceil_div(budget.context, PAGE) + budget.drafts) * budget.has_cache
        bodies = [self.largest(family) for family in Family]
        rows, logit_rows = max(body.rows for body in bodies), budget.logit_rows
        words = max(self._batch_size(body.rows, self._spans(body)) for body in bodies)
        self.batch_port = self.first.zeros((max(logit_rows, words),), I32, Role.PORT)
        self.stream = self.last.zeros((max(rows, logit_rows), decoder.settings.width), F32, Role.PORT)
        self.taps: dict[int, Tensor] = {}  # where the stream is kept as it enters these layers
        # The rows to pick, and then their draws.
        self.head_port = self.last.zeros((logit_rows + draws_size(logit_rows, decoder.vocabulary),), I32, Role.PORT)
        self.logits = self.last.zeros((logit_rows, decoder.vocabulary), F32, Role.PORT)
        # Where it can, the head leaves its tokens in the place of the next batch's.
        self.chosen = self.batch_port if self.first is self.last else self.last.zeros((logit_rows,), I32, Role.PORT)
        if decoder.tail:  # its port has the rows to pick, and then their batch
            self._unfinished = self.last.zeros(self.stream.shape, F32, Role.PORT)
            self._tail_port = self.last.zeros((self._tail_size(logit_rows),), I32, Role.PORT)
        self._batches = {kind: self._batch(kind) for kind in self.kinds() if kind.family and kind.stage is Stage.MAIN}

    def kinds(self) -> Iterator[Kind]:
        """The largest of each family first, as their arenas will do for the rest."""
        yield from (Kind(family, rows) for family, listed in self.sizes.items() for rows in reversed(listed))
        yield from (Kind(None, rows, Stage.TAIL) for rows in reversed(self.sizes[None]) if self._decoder.tail)

    def after(self, family: Family, rows: int = 1) -> list[Kind]:
        """What takes so many rows of a body to their tokens."""
        head = self.fitting(None, rows)
        return [head._replace(stage=Stage.TAIL), head] if self._decoder.tail and family is Family.PREFILL else [head]

    def samples(self) -> list[Kind]:
        """One of each sort."""
        return [self.largest(Family.PREFILL), Kind(Family.DECODE, 1), *self.after(Family.PREFILL)]

    def largest(self, family: Family | None) -> Kind:
        return Kind(family, self.sizes[family][-1])

    def fitting(self, family: Family | None, rows: int, spans: int = 1) -> Kind:
        if family is Family.PREFILL:
            rows = max(rows, (spans - 1) * sizes.ROWS_A_PROMPT + 1)
        return Kind(family, sizes.padded(rows, self.sizes[family]))

    def batch(self, kind: Kind) -> Batch:
        return self._batches[kind]

    def __getitem__(self, kind: Kind) -> Program:
        if kind not in self._built:
            plan = self.plan(kind)
            if any(device.must_compile(plan.steps_on(device)) for device in self._placer.devices):
                self.build_all()  # side by side, so that no later step has to wait for a compiler
            else:
                self._link(kind, plan)
        return self._built[kind]

    def build_all(self) -> None:
        plans = {kind: self.plan(kind) for kind in self.kinds() if kind not in self._built}
        for device in self._placer.devices:
            device.compile(step for plan in plans.values() for step in plan.steps_on(device))
        for kind, plan in plans.items():
            self._link(kind, plan)

    def settle_states(self) -> None:
        """Before they get memory. Nodes are fused for their devices, so they stand only if no state moves."""
        samples = {kind: self.nodes(kind) for kind in self.samples()}
        if not self._placer.exile_states([*chain(*samples.values())], self._budget.host):
            self._unplanned = samples

    def plan(self, kind: Kind) -> Plan:
        nodes = self._unplanned.pop(kind, None) or self.nodes(kind)
        return Plan(nodes, self._placer, self.first if kind.family else self.last)

    def nodes(self, kind: Kind) -> list[Node]:
        with ops.trace() as nodes:
            self._trace(kind)
        for node in nodes:
            if isinstance(node, ops.Projection):
                node.family = kind.family or Family.DECODE
        return fuse(nodes, self._placer) if self._settings.fuse else nodes

    def _trace(self, kind: Kind) -> None:
        if kind.family:
            self._trace_body(self.batch(kind))
        elif kind.stage is Stage.TAIL:
            self._trace_tail(kind.rows)
        else:
            self._trace_head(kind.rows)

    def _trace_body(self, batch: Batch) -> None:
        decoder = self._decoder
        stops_early = decoder.tail and batch.family is Family.PREFILL
        ports = (
            {decoder.tail.start: self._unfinished} if stops_early else {len(decoder.layers): self.stream}
        ) | self.taps
        streams = decoder.run(decoder.embed(batch.tokens), batch, max(ports))
        for layer, port in ports.items():
            streams[layer].buffer.back_with(start_of(port, streams[layer].shape).buffer)

    def _trace_tail(self, rows: int) -> None:
        picks, batch = self._tail_inputs(rows)
        x = self._decoder.finish(ops.get_rows(self.taps.get(self._decoder.tail.start, self._unfinished), picks), batch)
        x.buffer.back_with(start_of(self.stream, x.shape).buffer)

    def _tail_size(self, rows: int) -> int:
        return 2 * rows + self._batch_size(rows, rows)

    def _tail_inputs(self, rows: int) -> tuple[Tensor, Batch]:
        port = start_of(self._tail_port, (self._tail_size(rows),))
        return port[:rows], Batch(port[2 * rows :], rows, rows, Family.DECODE, self._budget.has(Use.WINDOW))

    def finish(self, rows: Sequence[int], tokens: Sequence[int], spans: Sequence[Span]) -> None:
        """Starts taking these rows of a prompt's step through the tail, to the start of the stream."""
        kind, starts = self.fitting(None, len(rows)), [0, *accumulate(span.length for span in spans)]
        own = []
        for row in rows:
            span = spans[index := bisect_right(starts, row) - 1]
            own.append(span._replace(position=span.position + row - starts[index], length=1, checkpoints=()))
        picks = [*rows, *[rows[0]] * (2 * kind.rows - len(rows))]  # twice the size, which keeps the batch aligned
        words = self._tail_inputs(kind.rows)[1].encode([tokens[row] for row in rows], own)
        write_words(self.last, self._tail_port, picks + words)
        self[kind._replace(stage=Stage.TAIL)].run()

    def _trace_head(self, rows: int) -> None:
        vocabulary = self._decoder.vocabulary
        port, logits = (
            start_of(self.head_port, (rows + draws_size(rows, vocabulary),)),
            start_of(self.logits, (rows, vocabulary)),
        )
        self._decoder.head(ops.get_rows(self.stream, port[:rows]), logits)
        ops.sample(logits, port[rows:], start_of(self.chosen, (rows,)))

    def _spans(self, kind: Kind) -> int:
        return min(self._budget.parallel, kind.rows if kind.family is Family.DECODE else sizes.prompts_in(kind.rows))

    def _batch_size(self, rows: int, spans: int) -> int:
        return (1 + self._budget.has(Use.WINDOW)) * Batch.size(rows, spans, spans * self.table_size)

    def _batch(self, kind: Kind) -> Batch:
        assert kind.family
        words = start_of(self.batch_port, (self._batch_size(kind.rows, self._spans(kind)),))
        return Batch(words, kind.rows, self._spans(kind), kind.family, self._budget.has(Use.WINDOW))

    def _link(self, kind: Kind, plan: Plan) -> None:
        if plan.fallbacks and not self._warned:
            self._warned = True
            counts = Counter(f"{p.node.NAME} from {p.home} to {p.device}" for p in plan.fallbacks)
            listed = ", ".join(f"{moved} x {count}" for moved, count in counts.items())
            log.warning(f"some ops fall back ({listed}); `bitlane explain` says why, and --strict refuses")
        self._built[kind] = Program(plan, self._arenas, stoppable=kind.family is Family.PREFILL)


def write_words(device: Device, port: Tensor, words: Sequence[int], start: int = 0) -> None:
    device.write(port.buffer.address + start * I32.itemsize, np.frombuffer(struct.pack(f"{len(words)}i", *words), U8))


def start_of(port: Tensor, shape: Shape) -> Tensor:
    """As a buffer of its own, so that only this much travels to another device."""
    part = Tensor.empty(shape, port.dtype)
    return replace(part, buffer=replace(port.buffer, nbytes=part.nbytes))
