"""A model on its devices, which runs the scheduler's steps. It knows nothing of text."""

import logging
import struct
from collections.abc import Callable, Iterator, Sequence
from itertools import islice

import numpy as np

from bitlane import models
from bitlane.backends import open_device
from bitlane.backends.registry import further_gpus, open_devices
from bitlane.engine import drafters
from bitlane.engine.budget import Budget
from bitlane.engine.draft_programs import DraftPrograms
from bitlane.engine.fit import HOST_REMEDY, fit
from bitlane.engine.loading import load_weights
from bitlane.engine.programs import Kind, Programs, Stage, write_words
from bitlane.engine.scheduler import Limits, Step
from bitlane.engine.settings import MAX_CONTEXT, Settings, require_count
from bitlane.errors import BitlaneError, OutOfMemory
from bitlane.files.gguf_file import GgufFile, read_gguf, require_model
from bitlane.graph import Placer
from bitlane.graph.mailbox import mailbox
from bitlane.graph.select import require_kernels
from bitlane.models.parameters import Adapter, Parameters, Use
from bitlane.ops import Family
from bitlane.ops.sample import Draw, draw_pieces
from bitlane.tensor import Array, Role

CPU_MICRO_BATCH, GPU_MICRO_BATCH = 512, 2048
CPU_MICRO_BATCH_BESIDE_REPLIES = 128
# The fit found room, so something else has taken it since.
LATE_GPU_REMEDY = "take less of it with --gpu-memory (gpu_memory=), or lower -c (context=) or -ngl (gpu_layers=)"

log = logging.getLogger("bitlane")


class Runner:
    def __init__(self, file: GgufFile, settings: Settings) -> None:
        require_model(file)
        self.file, self.settings = file, settings
        self.device = open_devices(settings.device, settings.threads)[0]
        draft, wanted = _draft_and_budget(file, settings)
        self.budget = budget = fit(wanted, settings)
        self.context = int(budget.context)
        require_count("context", self.context, 1, MAX_CONTEXT)  # after the fit, which names the bytes needed
        parameters = _parameters(file, settings, budget.pages, budget.slots, budget.window_pages)
        self.decoder, self.needs = models.build(parameters), parameters.needs
        self.drafter = drafters.build(draft, parameters, self.decoder)
        order = dict.fromkeys((self.device, *budget.devices, open_device("reference")))
        streamed = {need.operand.buffer: gpu for need in self.needs if (gpu := budget.streamed_to(need))}
        self.placer = Placer(list(order), settings.disabled, settings.is_strict, streamed)
        require_kernels(settings.disabled, self.placer.devices)
        try:
            self._allocate()
            self.build(every_size=False)
        except OutOfMemory as error:
            name, needed, free, remedy = error.args
            remedies = {device.name: LATE_GPU_REMEDY if device.is_gpu else HOST_REMEDY for device in order}
            raise OutOfMemory(name, needed, free, remedies.get(name, remedy)) from None
        self.micro_batch = self.programs.largest(Family.PREFILL).rows
        is_on_gpu = self.programs.last.is_gpu
        self.limits = Limits(
            parallel=budget.parallel,
            prefill_rows=self.micro_batch,
            prefill_rows_beside_replies=self.micro_batch
            if is_on_gpu
            else min(self.micro_batch, CPU_MICRO_BATCH_BESIDE_REPLIES),
            pages=budget.pages,
            slots=budget.slots * budget.has(Use.STATE),
            window_pages=budget.window_pages,
            reach=budget.reach,
            waypoints=budget.waypoints,
        )
        # With a part on another device, starting a step would hold back the tokens of the last.
        self.runs_ahead = is_on_gpu and all(budget.device_of(need) is self.programs.last for need in self.needs)
        self._has_cache = budget.has_cache
        self._mailbox = mailbox(self.programs.last, self.programs.chosen, budget.decode_rows, budget.host)
        self._words: list[int] = []  # of the latest batch
        self._step = Step(Family.DECODE)  # which it is of
        self.choices = 0  # the rows of the latest head

    def _allocate(self) -> None:
        load_weights(self.needs, self.budget)
        parts = self.decoder, self.budget, self.settings, self.placer
        self.programs = (
            DraftPrograms(*parts, self.drafter, self._draft_length(self.drafter)) if self.drafter else Programs(*parts)
        )
        pools = [need for need in self.needs if need.source is None]
        for need in pools:
            need.operand.buffer.device = self.budget.device_of(need).name
        if self.budget.gpus:
            self.programs.settle_states()
        for buffer in (need.operand.buffer for need in pools):
            buffer.back_with(self.placer.device_named(buffer.device).allocate(buffer.nbytes, Role.STATE))

    def _draft_length(self, drafter: drafters.Drafter) -> int:
        if (asked := self.settings.draft_max or drafter.usual) > drafter.longest:
            log.warning(
                f"drafts have {drafter.longest} tokens, the most that this {drafter.NAME} gives, and not {asked}"
            )
        return min(int(asked), drafter.longest)

    def build(self, *, every_size: bool) -> None:
        """At least one program of each kind, so that strict mode refuses before anything runs."""
        if every_size:
            self.programs.build_all()
        for kind in self.programs.samples():
            self.programs[kind]

    @property
    def bytes_a_token(self) -> int:
        """What a decode step of one sequence must read and write, apart from the cache."""
        return self.bytes_of(Kind(Family.DECODE, 1)) + self.bytes_of(Kind(None, 1))

    def bytes_of(self, kind: Kind) -> int:
        return sum(placed.node.bytes_moved() for placed in self.programs[kind].plan.placed)

    def kind_of(self, step: Step) -> Kind:
        return self.programs.fitting(step.family, sum(span.length for span in step.spans), len(step.spans))

    def read(self, step: Step, tokens: Sequence[int] | None, should_stop: Callable[[], bool] = bool) -> None:
        """Start on a step's rows. With no `tokens`, they are the ones that `choose` left."""
        self.write_batch(step, tokens)
        self.run_batch(step, should_stop)

    def write_batch(self, step: Step, tokens: Sequence[int] | None) -> None:
        programs, left = self.programs, 0 if tokens else len(step.spans)
        spans = step.spans if self._has_cache else [span._replace(pages=()) for span in step.spans]
        self._step = step
        self._words = programs.batch(self.kind_of(step)).encode(tokens or [0] * left, spans)
        write_words(programs.first, programs.batch_port, self._words[left:], left)

    def run_batch(self, step: Step, should_stop: Callable[[], bool] = bool) -> None:
        self.programs[kind := self.kind_of(step)].run(should_stop)
        if isinstance(self.drafter, drafters.Network) and any(sequence.is_followed for sequence in step.sequences):
            self.programs[kind._replace(stage=Stage.FOLLOW)].run(should_stop)

    def replay(self, step: Step, lengths: Sequence[int]) -> None:
        """Starts taking the states of the latest step's first spans back to where they were after so many rows."""
        programs, kind = self.programs, self.kind_of(step)
        programs.batch(kind).shorten(self._words, lengths)
        write_words(programs.first, programs.batch_port, self._words)
        programs[kind._replace(stage=Stage.REPLAY)].run()

    def choose(self, rows: Sequence[int], draws: Sequence[Draw]) -> None:
        """Start on the tokens that follow these rows of the latest step."""
        if rows:
            self._run_head(rows, draws)
            self.choices = len(rows)
        self._mailbox.post()

    def chosen(self) -> list[int]:
        """Waits for `choose`, and not for what was started since. The list may go on past its rows."""
        return self._mailbox.collect()

    def logits_of_choice(self, place: int) -> Array:
        return self.programs.last.download(self.programs.logits[place])

    def logits(self, rows: range) -> Iterator[tuple[int, Array]]:
        """Of these rows of the latest step, some at a time, each lot after the count of those before it."""
        for done in range(0, len(rows), self.budget.logit_rows):
            some = rows[done : done + self.budget.logit_rows]
            self._run_head(some, [])
            yield done, self.programs.last.download(self.programs.logits[: len(some)])

    def _run_head(self, rows: Sequence[int], draws: Sequence[Draw]) -> None:
        programs = self.programs
        if self.decoder.tail and self._step.family is Family.PREFILL:
            programs.finish(rows, self._words, self._step.spans)
            rows = range(len(rows))
        kind = programs.fitting(None, len(rows))
        picks = struct.pack(f"{kind.rows}i", *rows, *[rows[0]] * (kind.rows - len(rows)))
        pieces = draw_pieces([*draws, *[Draw()] * (kind.rows - len(draws))])
        programs.last.write_joined(programs.head_port.buffer.address, [picks, *pieces])
        programs[kind].run()


def _draft_and_budget(file: GgufFile, settings: Settings) -> tuple[drafters.Source, Budget]:
    """A prediction block that nobody asked for does not stop a model from loading."""
    draft = None if settings.draft_max == 0 else drafters.find(settings.draft, file)
    try:
        return draft, wanted_budget(file, settings, draft)
    except BitlaneError as error:
        if not draft or settings.draft != "auto":
            raise
        budget = wanted_budget(file, settings)
        log.warning(f"the file's MTP block is not used: {error}")
        return None, budget


def wanted_budget(file: GgufFile, settings: Settings, draft: drafters.Source = None) -> Budget:
    """A first build checks the file, and gives the sizes."""
    device, *others = open_devices(settings.device, settings.threads)
    parameters = _parameters(file, settings)
    decoder = models.build(parameters)
    drafter = drafters.build(draft, parameters, decoder)
    if settings.device == "auto" and device.is_gpu and settings.tensor_split is not None:
        others = list(islice(further_gpus(device), len(settings.tensor_split) - 1))
    gpus = (device, *others) if device.is_gpu else ()
    layers = len(decoder.layers) if gpus else 0
    has_experts = any(need.use is Use.EXPERTS for need in parameters.needs)
    return Budget(
        needs=parameters.needs,
        vocabulary=decoder.vocabulary,
        gpus=gpus,
        host=open_device("cpu", settings.threads) if gpus or device.is_coprocessor else device,
        context=int(settings.context or min(decoder.trained_context, MAX_CONTEXT)),
        gpu_layers=layers if settings.gpu_layers is None else min(layers, settings.gpu_layers),
        cpu_expert_layers=settings.n_cpu_moe,
        micro_batch=settings.micro_batch or (GPU_MICRO_BATCH if gpus else CPU_MICRO_BATCH),
        streams=bool(settings.op_offload),
        experts_used=int(np.max(parameters.keys.value("expert_used_count", 1))) if has_experts else 0,
        drafts=drafter is not None,
        taps=len(drafter.taps) * decoder.settings.width if isinstance(drafter, drafters.Network) else 0,
    )


def _parameters(
    file: GgufFile, settings: Settings, pages: int = 1, slots: int = 1, window_pages: int = 1
) -> Parameters:
    adapters = [Adapter(read_gguf(path), float(scale)) for path, scale in settings.adapter_scales.items()]
    return Parameters(file, pages, slots, window_pages, adapters=adapters, q8_caches=settings.q8_caches)
