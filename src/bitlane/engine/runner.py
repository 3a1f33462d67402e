"""A model on its devices, with a program for each batch size. It knows nothing of text."""

import logging
from collections import Counter
from collections.abc import Sequence
from functools import cached_property

import numpy as np

from bitlane import models, ops
from bitlane.backends import Device, open_device
from bitlane.engine import buckets
from bitlane.engine.budget import Budget, fit, remedy
from bitlane.engine.loading import allocate_states, load_weights
from bitlane.engine.settings import MAX_CONTEXT, Settings, require_count
from bitlane.engine.snapshots import Snapshots
from bitlane.errors import OutOfMemory
from bitlane.files.gguf_file import GgufFile, require_model
from bitlane.graph import Arenas, Placer, Plan, Program, fuse
from bitlane.graph.select import require_kernels
from bitlane.models.parameters import Parameters, Use
from bitlane.ops.attention import CACHE_TILE
from bitlane.ops.top_k import MAX_CANDIDATES
from bitlane.tensor import F32, I32, Array, Role, Tensor, round_up

CPU_MICRO_BATCH, GPU_MICRO_BATCH = 512, 2048
ALL_LOGITS_BYTES = 256 << 20  # bounds the batch when every token's logits are wanted

log = logging.getLogger("bitlane")


class Runner:
    def __init__(self, file: GgufFile, settings: Settings) -> None:
        require_model(file)
        self.file, self.settings = file, settings
        self.device = open_device(settings.device, settings.threads)
        self.budget = fit(self._wanted(), settings)
        self.context = int(self.budget.context)
        require_count("context", self.context, 1, MAX_CONTEXT)  # after the fit, which names the bytes needed
        self.micro_batch = min(self.budget.micro_batch, self.context)
        parameters = Parameters(file, round_up(self.context, CACHE_TILE))
        self.decoder, self.needs = models.build(parameters), parameters.needs
        order = dict.fromkeys((self.device, self.budget.host, open_device("reference")))
        self.placer = Placer(list(order), settings.disabled, settings.is_strict)
        require_kernels(settings.disabled, self.placer.devices)
        self._arenas, self._warned = Arenas(), False
        self._programs: dict[tuple[int, bool], Program] = {}
        try:
            self._allocate()
            self.program(self.micro_batch)  # first, as its arena is the largest
            self.program(1)
        except OutOfMemory as error:
            name, needed, free, _ = error.args
            raise OutOfMemory(name, needed, free, remedy(self.placer.device_named(name))) from None

    def _wanted(self) -> Budget:
        """A first build checks the file, and gives the sizes."""
        settings, parameters = self.settings, Parameters(self.file, CACHE_TILE)
        decoder = models.build(parameters)
        gpu = self.device if self.device.is_gpu else None
        layers = len(decoder.layers)
        return Budget(
            needs=parameters.needs,
            gpu=gpu,
            host=open_device("cpu", settings.threads) if gpu or self.device.is_coprocessor else self.device,
            context=settings.context or min(decoder.trained_context, MAX_CONTEXT),
            gpu_layers=layers if settings.gpu_layers is None else min(layers, settings.gpu_layers),
            cpu_expert_layers=settings.n_cpu_moe,
            micro_batch=settings.micro_batch or (GPU_MICRO_BATCH if gpu else CPU_MICRO_BATCH),
        )

    def _allocate(self) -> None:
        device_of = self.budget.device_of
        load_weights(self.needs, device_of)
        self.states = allocate_states(self.needs, device_of)
        self.snapshots = Snapshots(self.states)
        self._first, self._last = device_of(self.needs[0]), device_of(self.needs[-1])
        vocabulary = self.decoder.vocabulary
        # The position and then the tokens; the best scores and then their ids. Each pair travels in one copy.
        self._inputs = self._first.zeros((1 + self.micro_batch,), I32, Role.PORT)
        self._best = self._last.zeros((2, min(MAX_CANDIDATES, vocabulary)), I32, Role.PORT)
        self._logits = self._last.zeros((1, vocabulary), F32, Role.PORT)
        self._penalties = self._last.zeros((vocabulary,), F32, Role.PORT)
        self.all_logits_batch = buckets.largest_within(ALL_LOGITS_BYTES // self._logits.nbytes, self.micro_batch)

    @cached_property
    def _all_logits(self) -> Tensor:
        return self._last.zeros((self.all_logits_batch, self.decoder.vocabulary), F32, Role.PORT)

    @property
    def bytes_a_token(self) -> int:
        """What a decode step must read and write, apart from the cache."""
        return sum(placed.node.bytes_moved() for placed in self.program(1).plan.placed)

    def plan(self, tokens: int, all_logits: bool = False) -> Plan:
        position, ids = self._inputs[:1], self._inputs[1 : 1 + tokens]
        with ops.trace() as nodes:
            self.decoder(ids, position, self._all_logits[:tokens] if all_logits else self._logits)
            if not all_logits:
                scores = Tensor.dense(self._best.buffer, self._best.shape[1:], F32)
                ops.top_k(self._logits[0], self._penalties, scores, self._best[1])
        return Plan(fuse(nodes, self.placer) if self.settings.fuse else nodes, self.placer)

    def program(self, tokens: int, all_logits: bool = False) -> Program:
        if (tokens, all_logits) not in self._programs:
            plan = self.plan(tokens, all_logits)
            self._warn_of_fallbacks(plan)
            for device in self.placer.devices:
                if device.must_compile(plan.steps_on(device)):
                    self._compile_every_size(device, all_logits)
            self._programs[tokens, all_logits] = Program(plan, self._arenas)
        return self._programs[tokens, all_logits]

    def _compile_every_size(self, device: Device, all_logits: bool) -> None:
        """Once there is anything to compile, do it all side by side, so that no later prompt has to wait."""
        sizes = buckets.every_size(self.all_logits_batch if all_logits else self.micro_batch)
        device.compile(step for size in sizes for step in self.plan(size, all_logits).steps_on(device))

    def _warn_of_fallbacks(self, plan: Plan) -> None:
        if plan.fallbacks and not self._warned:
            self._warned = True
            counts = Counter(f"{p.node.NAME} from {p.home} to {p.device}" for p in plan.fallbacks)
            listed = ", ".join(f"{moved} x {count}" for moved, count in counts.items())
            log.warning(f"some ops fall back ({listed}); `bitlane explain` says why, and --strict refuses")

    def start(self, tokens: Sequence[int], position: int, all_logits: bool = False) -> None:
        """Start on one batch, whose size is a bucket's. Reading a result waits for it."""
        program = self.program(len(tokens), all_logits)
        self._first.write(self._inputs.buffer.address, np.array([position, *tokens], np.int32))
        program.run()

    def wait(self) -> None:
        self._last.synchronize()

    def best(self) -> tuple[Array, Array]:
        """The last token's highest logits, less their penalties, and their ids."""
        best = np.empty(self._best.shape, np.int32)
        self._last.read(self._best.buffer.address, best)
        return best[0].view(np.float32), best[1]

    def scores(self) -> Array:
        """All the last token's logits, less their penalties."""
        return np.asarray(self._last.download(self._logits)[0] - self._last.download(self._penalties))

    def read_all_logits(self, out: Array) -> None:
        self._last.read(self._all_logits.buffer.address, out)

    def clear_caches(self) -> None:
        for need in self.needs:
            if need.use is Use.CACHE:
                self.budget.device_of(need).clear(need.operand.buffer.address, need.operand.nbytes)

    def clear_penalties(self) -> None:
        self._last.clear(self._penalties.buffer.address, self._penalties.nbytes)

    def penalize(self, token: int, penalty: float) -> None:
        self._last.write(self._penalties.buffer.address + token * F32.itemsize, np.array(penalty, np.float32))
