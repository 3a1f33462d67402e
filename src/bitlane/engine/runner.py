"""A model on its devices, which runs the scheduler's steps. It knows nothing of text."""

import struct
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from bitlane import models
from bitlane.backends import open_device
from bitlane.engine.budget import Budget, fit, remedy
from bitlane.engine.loading import load_weights
from bitlane.engine.programs import Kind, Programs
from bitlane.engine.scheduler import Limits, Step
from bitlane.engine.settings import MAX_CONTEXT, Settings, require_count
from bitlane.errors import OutOfMemory
from bitlane.files.gguf_file import GgufFile, read_gguf, require_model
from bitlane.graph import Placer
from bitlane.graph.select import require_kernels
from bitlane.models.parameters import Adapter, Parameters, Use
from bitlane.ops import Family
from bitlane.ops.sample import Draw, encode_draws
from bitlane.tensor import I32, U8, Array, Role

CPU_MICRO_BATCH, GPU_MICRO_BATCH = 512, 2048
CPU_MICRO_BATCH_BESIDE_REPLIES = 128


class Runner:
    def __init__(self, file: GgufFile, settings: Settings) -> None:
        require_model(file)
        self.file, self.settings = file, settings
        self.device = open_device(settings.device, settings.threads)
        self.budget = budget = fit(wanted_budget(file, settings), settings)
        self.context = int(budget.context)
        require_count("context", self.context, 1, MAX_CONTEXT)  # after the fit, which names the bytes needed
        parameters = Parameters(file, budget.pages, budget.slots, adapters=_adapters(settings))
        self.decoder, self.needs = models.build(parameters), parameters.needs
        order = dict.fromkeys((self.device, budget.host, open_device("reference")))
        self.placer = Placer(list(order), settings.disabled, settings.is_strict)
        require_kernels(settings.disabled, self.placer.devices)
        try:
            self._allocate()
            self.build(every_size=False)
        except OutOfMemory as error:
            name, needed, free, _ = error.args
            raise OutOfMemory(name, needed, free, remedy(self.placer.device_named(name))) from None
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
        )
        # With a part on the CPU, starting a step would hold back the tokens of the last.
        self.runs_ahead = all(budget.device_of(need).is_gpu for need in self.needs)
        self._has_cache = budget.has(Use.CACHE)
        self._mailbox = self.programs.last.mailbox(self.programs.chosen.buffer.address, budget.parallel)

    def _allocate(self) -> None:
        load_weights(self.needs, self.budget)
        self.programs = Programs(self.decoder, self.budget, self.settings, self.placer)
        pools = [need for need in self.needs if need.source is None]
        for need in pools:
            need.operand.buffer.device = self.budget.device_of(need).name
        if self.budget.gpu:
            nodes = [node for family in Family for node in self.programs.nodes(self.programs.largest(family))]
            self.placer.exile_states(nodes, self.budget.host)
        for buffer in (need.operand.buffer for need in pools):
            buffer.back_with(self.placer.device_named(buffer.device).allocate(buffer.nbytes, Role.STATE))

    def build(self, *, every_size: bool) -> None:
        """At least one program of each kind, so that strict mode refuses before anything runs."""
        if every_size:
            self.programs.build_all()
        for kind in (self.programs.largest(Family.PREFILL), Kind(Family.DECODE, 1), Kind(None, 1)):
            self.programs[kind]

    @property
    def bytes_a_token(self) -> int:
        """What a decode step of one sequence must read and write, apart from the cache."""
        plans = (self.programs[Kind(family, 1)].plan for family in (Family.DECODE, None))
        return sum(placed.node.bytes_moved() for plan in plans for placed in plan.placed)

    def kind_of(self, step: Step) -> Kind:
        return self.programs.fitting(step.family, sum(span.length for span in step.spans), len(step.spans))

    def read(self, step: Step, tokens: Sequence[int] | None, should_stop: Callable[[], bool] = bool) -> None:
        """Start on a step's rows. With no `tokens`, they are the ones that `choose` left."""
        programs, kind = self.programs, self.kind_of(step)
        spans = step.spans if self._has_cache else [span._replace(pages=()) for span in step.spans]
        left = 0 if tokens else len(spans)
        words = programs.batch(kind).encode(tokens or [0] * left, spans)[left:]
        address = programs.batch_port.buffer.address + left * I32.itemsize
        programs.first.write(address, np.frombuffer(struct.pack(f"{len(words)}i", *words), U8))
        programs[kind].run(should_stop)

    def choose(self, rows: Sequence[int], draws: Sequence[Draw]) -> None:
        """Start on the tokens that follow these rows of the latest step."""
        if rows:
            self._run_head(rows, draws)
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
        kind = programs.fitting(None, len(rows))
        picks = struct.pack(f"{kind.rows}i", *rows, *[rows[0]] * (kind.rows - len(rows)))
        words = picks + encode_draws([*draws, *[Draw()] * (kind.rows - len(draws))])
        programs.last.write(programs.head_port.buffer.address, np.frombuffer(words, U8))
        programs[kind].run()


def wanted_budget(file: GgufFile, settings: Settings) -> Budget:
    """A first build checks the file, and gives the sizes."""
    device, parameters = open_device(settings.device, settings.threads), Parameters(file, adapters=_adapters(settings))
    decoder = models.build(parameters)
    gpu = device if device.is_gpu else None
    layers = len(decoder.layers)
    return Budget(
        needs=parameters.needs,
        vocabulary=decoder.vocabulary,
        gpu=gpu,
        host=open_device("cpu", settings.threads) if gpu or device.is_coprocessor else device,
        context=int(settings.context or min(decoder.trained_context, MAX_CONTEXT)),
        gpu_layers=layers if settings.gpu_layers is None else min(layers, settings.gpu_layers),
        cpu_expert_layers=settings.n_cpu_moe,
        micro_batch=settings.micro_batch or (GPU_MICRO_BATCH if gpu else CPU_MICRO_BATCH),
    )


def _adapters(settings: Settings) -> list[Adapter]:
    return [Adapter(read_gguf(path), float(scale)) for path, scale in settings.adapter_scales.items()]
