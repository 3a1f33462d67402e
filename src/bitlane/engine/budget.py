"""What goes where, and how much memory that takes. fit.py chooses a budget."""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass

from bitlane.backends import Device
from bitlane.engine.prefix_cache import WAYPOINTS
from bitlane.graph.streaming import RING_WEIGHTS
from bitlane.models.parameters import Need, Use
from bitlane.ops.batch import PAGE
from bitlane.ops.sample import draws_size
from bitlane.quants import Packed
from bitlane.tensor import F32, ceil_div

GPU_PARALLEL, CPU_PARALLEL = 64, 16  # by default, if their states fit
LANDMARK_SLOTS = 1 + 3  # beside the sequences' own: FRESH, and one chat's landmarks
WINDOW_STEP = 512  # tokens of a prompt that the least pool for windows lets a step read
GPU_DRAFT_ROWS, CPU_DRAFT_ROWS = 64, 32  # that a decode step with drafts may have, at least
LOGGED_ACTIVATIONS = 3  # for each channel of a recurrent state, to replay a row
LOGIT_ROWS = 64  # at least
LIVE_ACTIVATIONS = 4  # of the widest kind, at any one time
ARRIVED_WEIGHTS = 2  # of the largest that are streamed, in the arena at any one time
GPU_OVERHEAD = 512 << 20  # kernels, graphs, cuBLAS, and weights decoded for it


@dataclass(frozen=True)
class Budget:
    needs: Sequence[Need]  # of the model with one page and one slot
    vocabulary: int
    gpus: tuple[Device, ...]  # in the order of their layers
    host: Device
    context: int
    gpu_layers: int  # the last ones, as in llama.cpp; with none, the GPUs are not used
    cpu_expert_layers: int  # the first ones
    micro_batch: int
    streams: bool = False  # a GPU multiplies prompts by the host's matrices too
    cpu_pool_layers: int = 0  # the first ones. The others of the CPU's have only their matrices there.
    cpu_tables: bool = False  # the embeddings, even if the first layer is not
    starts: tuple[int, ...] = ()  # the first layer of each GPU but the first
    experts_used: int = 0  # by a token
    drafts: bool = False
    taps: int = 0  # floats of each row that a drafter reads
    parallel: int = 1
    pool_tokens: int = 0  # a context is the least
    waypoints: bool = True  # states are kept at those
    more_slots: int = 0  # than one sequence needs
    wanted_window_pages: int = 0  # one sequence's are the least
    widens: bool = False  # the weights on the host that are faster for it

    @property
    def layers(self) -> int:
        return self.needs[-1].layer + 1

    @property
    def pages(self) -> int:
        return ceil_div(max(self.context, self.pool_tokens), PAGE)

    @property
    def kept_slots(self) -> int:
        return LANDMARK_SLOTS + WAYPOINTS * self.waypoints

    @property
    def slots(self) -> int:
        return self.kept_slots + 1 + self.more_slots

    @property
    def reach(self) -> int:
        return max(need.reach for need in self.needs)

    @property
    def window_pages(self) -> int:
        least = min(ceil_div(self.context, PAGE), self.reach + WINDOW_STEP // PAGE)
        return max(least, min(self.pages, self.wanted_window_pages)) * self.has(Use.WINDOW)

    @property
    def counts(self) -> dict[Use, int]:
        """Of pages and of slots."""
        return {Use.CACHE: self.pages, Use.WINDOW: self.window_pages, Use.STATE: self.slots}

    @property
    def has_cache(self) -> bool:
        return self.has(Use.CACHE) or self.has(Use.WINDOW)

    @property
    def decode_rows(self) -> int:
        return max(self.parallel, self.drafts * (GPU_DRAFT_ROWS if self.gpu_layers else CPU_DRAFT_ROWS))

    @property
    def logit_rows(self) -> int:
        return max(LOGIT_ROWS, self.decode_rows)

    def has(self, use: Use) -> bool:
        return any(need.use is use for need in self.needs)

    @property
    def devices(self) -> tuple[Device, ...]:
        return *self.gpus, self.host

    def gpu_of(self, layer: int) -> Device:
        return self.gpus[bisect_right(self.starts, layer)]

    def device_of(self, need: Need) -> Device:
        if not self.gpu_layers:
            return self.host
        cpu_layers = self.layers - self.gpu_layers
        match need.use:
            case Use.EXPERTS:
                cpu_layers = max(cpu_layers, self.cpu_expert_layers)
            case Use.TABLE:
                cpu_layers = max(cpu_layers, self.cpu_tables)
            case Use.VECTOR | Use.CACHE | Use.WINDOW | Use.STATE if self.streams:
                cpu_layers = min(cpu_layers, self.cpu_pool_layers)
        return self.host if need.layer < cpu_layers else self.gpu_of(need.layer)

    def streamed_to(self, need: Need) -> Device | None:
        may_stream = self.streams and self.gpu_layers and need.use in (Use.MATRIX, Use.EXPERTS)
        return self.gpu_of(need.layer) if may_stream and self.device_of(need) is self.host else None

    def widened_bytes(self, need: Need) -> int:
        """0 for what keeps the size that it has in the file. A GPU cannot take what was widened."""
        weight, widens = need.operand, self.widens and not self.streamed_to(need)
        return self.device_of(need).widened_bytes(weight) if widens and isinstance(weight, Packed) else 0

    def bytes_on(self, device: Device) -> int:
        """An estimate, on the high side."""
        here = {need.identity: need for need in self.needs if self.device_of(need) is device}.values()
        streamed = [need for need in self.needs if self.streamed_to(need) is device]
        if not (here or streamed):
            return 0
        counts = self.counts
        sizes = ((self.widened_bytes(need) or _bytes_of(need, device)) * counts.get(need.use, 1) for need in here)
        largest = max((_bytes_of(need, device) for need in streamed), default=0)
        held = sum(map(device.footprint, sizes)) + (RING_WEIGHTS + ARRIVED_WEIGHTS) * largest
        rows = max(min(self.micro_batch, self.context), self.logit_rows)
        floats = rows * max(map(self._floats_a_row, (*here, *streamed)))
        if device is self.device_of(self.needs[-1]):  # the ports of the head
            floats += self.logit_rows * self.vocabulary * (1 + self.drafts) + draws_size(
                self.logit_rows, self.vocabulary
            )
            floats += rows * (self.needs[0].operand.shape[-1] + 2 * self.taps)
        channels = sum(need.operand.shape[1] for need in here if need.use is Use.STATE)
        floats += self.drafts * self.decode_rows * LOGGED_ACTIVATIONS * channels
        return held + floats * F32.itemsize + GPU_OVERHEAD * (not device.shares_host_memory)

    def _floats_a_row(self, need: Need) -> int:
        """Live around the op that reads it."""
        shape = need.operand.shape
        return 2 * self.experts_used * sum(shape[1:]) if need.use is Use.EXPERTS else LIVE_ACTIVATIONS * shape[-1]

    def __str__(self) -> str:
        """What went where, in one line."""
        if not self.gpu_layers:
            return f"{self.host} ({self.host.description})"
        parts = []
        for gpu in self.gpus:
            count = sum(self.gpu_of(layer) is gpu for layer in range(self.layers - self.gpu_layers, self.layers))
            parts.append(f"{gpu} ({gpu.description})" + f", {count} of {self.layers} layers" * (count < self.layers))
        on_host = [need for need in self.needs if self.device_of(need) is self.host]
        if not on_host:
            return " and ".join(parts)
        first = self.layers - self.gpu_layers
        experts = {need.layer for need in on_host if need.use is Use.EXPERTS and need.layer >= first}
        kinds = {"the rest": first, f"the experts of {len(experts)} layer{'s' * (len(experts) > 1)}": experts}
        what = " and ".join(kind for kind, is_there in kinds.items() if is_there) or "the embedding"
        held = sum({need.identity: need.operand.nbytes for need in on_host if need.source is not None}.values())
        streams = ", streamed for prompts" * any(map(self.streamed_to, on_host))
        return f"{' and '.join(parts)}, with {what} on the CPU ({held / 2**30:.1f} GiB{streams})"


def _bytes_of(need: Need, device: Device) -> int:
    return device.packed_bytes(need.operand) if isinstance(need.operand, Packed) else need.operand.nbytes
