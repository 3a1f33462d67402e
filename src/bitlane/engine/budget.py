"""Weighing a model against memory: its context, which layers go to the GPU, and how large its pools are."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bitlane.backends import Device
from bitlane.engine.prefix_cache import WAYPOINT_REACH, WAYPOINTS
from bitlane.engine.scheduler import checkpoints_for
from bitlane.engine.settings import Settings
from bitlane.errors import OutOfMemory
from bitlane.graph.select import WIDEN
from bitlane.models.parameters import Need, Use
from bitlane.ops.batch import PAGE
from bitlane.quants import Packed
from bitlane.tensor import F32, ceil_div

# A default context is the largest of these that leaves half of the spare memory alone.
DEFAULT_CONTEXTS = (32768, 16384, 8192, 4096)
GPU_PARALLEL, CPU_PARALLEL = 64, 16  # by default, if their states fit
# Beyond what one sequence needs, the pools take at most this share of the spare memory; more if `parallel` is given.
POOL_SHARE, ASKED_POOL_SHARE, STATES_OF_POOL = 1 / 4, 3 / 4, 2 / 3
MOST_POOL_TOKENS = 2**21
KEPT_SLOTS = 1 + WAYPOINTS + 3  # beside the sequences' own: FRESH, and one chat's waypoints and landmarks
WINDOW_STEP = 512  # tokens of a prompt that the least pool for windows lets a step read
GPU_DRAFT_ROWS, CPU_DRAFT_ROWS = 64, 32  # that a decode step with drafts may have, at least
LOGGED_ACTIVATIONS = 3  # for each channel of a recurrent state, to replay a row
LOGIT_ROWS = 64  # at least
LIVE_ACTIVATIONS = 4  # of the widest kind, at any one time
GPU_OVERHEAD = 512 << 20  # kernels, cuBLAS, and weights decoded for it

log = logging.getLogger("bitlane")


@dataclass(frozen=True)
class Budget:
    needs: Sequence[Need]  # of the model with one page and one slot
    vocabulary: int
    gpu: Device | None
    host: Device
    context: int
    gpu_layers: int  # the last ones, as in llama.cpp
    cpu_expert_layers: int  # the first ones
    micro_batch: int
    drafts: bool = False
    taps: int = 0  # floats of each row that a drafter reads
    parallel: int = 1
    pool_tokens: int = 0  # a context is the least
    slots: int = KEPT_SLOTS + 1
    wanted_window_pages: int = 0  # one sequence's are the least
    widens: bool = False  # the weights on the host that are faster for it

    @property
    def layers(self) -> int:
        return self.needs[-1].layer + 1

    @property
    def pages(self) -> int:
        return ceil_div(max(self.context, self.pool_tokens), PAGE)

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
        return max(self.parallel, self.drafts * (GPU_DRAFT_ROWS if self.gpu and self.gpu_layers else CPU_DRAFT_ROWS))

    @property
    def logit_rows(self) -> int:
        return max(LOGIT_ROWS, self.decode_rows)

    def has(self, use: Use) -> bool:
        return any(need.use is use for need in self.needs)

    def device_of(self, need: Need) -> Device:
        held_back = need.use is Use.EXPERTS and need.layer < self.cpu_expert_layers
        return self.gpu if self.gpu and not held_back and need.layer >= self.layers - self.gpu_layers else self.host

    def widened_bytes(self, need: Need) -> int:
        """0 for what keeps the size that it has in the file."""
        weight = need.operand
        return self.device_of(need).widened_bytes(weight) if self.widens and isinstance(weight, Packed) else 0

    def bytes_on(self, device: Device) -> int:
        """An estimate, on the high side."""
        here = {need.identity: need for need in self.needs if self.device_of(need) is device}.values()
        if not here:
            return 0
        counts = self.counts
        held = sum((self.widened_bytes(need) or _bytes_of(need, device)) * counts.get(need.use, 1) for need in here)
        widest = max(need.operand.shape[-1] for need in here)
        floats = LIVE_ACTIVATIONS * min(self.micro_batch, self.context) * widest
        is_last = device is self.device_of(self.needs[-1])
        floats += (self.logit_rows * self.vocabulary * (1 + self.drafts) + 2 * self.micro_batch * self.taps) * is_last
        channels = sum(need.operand.shape[1] for need in here if need.use is Use.STATE)
        floats += self.drafts * self.decode_rows * LOGGED_ACTIVATIONS * channels
        return held + floats * F32.itemsize + GPU_OVERHEAD * (not device.shares_host_memory)

    def __str__(self) -> str:
        if not self.gpu or not self.gpu_layers:
            return f"{self.host} ({self.host.description})"
        split = f", {self.gpu_layers} of {self.layers} layers" if self.gpu_layers < self.layers else ""
        return f"{self.gpu} ({self.gpu.description}){split}"


def _bytes_of(need: Need, device: Device) -> int:
    return device.packed_bytes(need.operand) if isinstance(need.operand, Packed) else need.operand.nbytes


def fit(wanted: Budget, settings: Settings) -> Budget:
    """Shorten the context, and then move layers to the CPU, as far as `settings` leave them open."""
    free = {device: device.free_memory() for device in (wanted.gpu, wanted.host) if device}
    budget = wanted
    if settings.context is None and wanted.has_cache:
        *longer, budget = (replace(wanted, context=min(context, wanted.context)) for context in DEFAULT_CONTEXTS)
        halfway = {device: (budget.bytes_on(device) + room) / 2 for device, room in free.items()}
        budget = next((b for b in longer if all(b.bytes_on(d) <= room for d, room in halfway.items())), budget)
    if budget.gpu and settings.gpu_layers is None and not settings.is_strict:
        gpu = budget.gpu
        while budget.bytes_on(gpu) > free[gpu]:
            budget = replace(budget, gpu_layers=budget.gpu_layers - 1)
    host, widened = budget.host, replace(budget, widens=WIDEN not in settings.disabled)
    if widened.bytes_on(host) <= (budget.bytes_on(host) + free[host]) / 2:  # it leaves half of the spare memory alone
        budget = widened
    spare = {device: room - budget.bytes_on(device) for device, room in free.items()}
    for device, room in free.items():
        if spare[device] < 0:
            raise OutOfMemory(device.name, room - spare[device], room, remedy(device))
    if budget.gpu_layers < wanted.gpu_layers:
        log.warning(f"only {budget.gpu_layers} of {budget.layers} layers fit on {budget.gpu}; the rest run on the CPU")
    return _with_pools(budget, settings, spare)


def _with_pools(budget: Budget, settings: Settings, spare: dict[Device, int]) -> Budget:
    """From a budget for one sequence to one for many."""
    room = {
        device: nbytes * (ASKED_POOL_SHARE if settings.parallel else POOL_SHARE) for device, nbytes in spare.items()
    }

    def grow(use: Use, wanted: int, share: float) -> int:
        """How many more pages or slots fit in a share of the room, which they then take."""
        each = {
            d: sum(n.operand.nbytes for n in budget.needs if n.use is use and budget.device_of(n) is d) for d in room
        }
        more = int(min([wanted, *(room[device] * share // nbytes for device, nbytes in each.items() if nbytes)]))
        room.update({device: room[device] - more * nbytes for device, nbytes in each.items()})
        return max(0, more)

    parallel = int(settings.parallel or (GPU_PARALLEL if budget.gpu and budget.gpu_layers else CPU_PARALLEL))
    slots = budget.slots + grow(Use.STATE, 1 + parallel + checkpoints_for(parallel) - budget.slots, STATES_OF_POOL)
    parallel = int(settings.parallel or min(parallel, slots - KEPT_SLOTS))
    wanted_pages = min(parallel * budget.pages, max(budget.pages, MOST_POOL_TOKENS // PAGE))
    most_window_pages = min(_wanted_window_pages(budget, parallel), wanted_pages) * budget.has(Use.WINDOW)
    window_pages = budget.window_pages + grow(Use.WINDOW, most_window_pages - budget.window_pages, STATES_OF_POOL)
    tokens = (budget.pages + grow(Use.CACHE, wanted_pages - budget.pages, 1)) * PAGE
    return replace(
        budget,
        parallel=parallel,
        pool_tokens=settings.pool_tokens or tokens,
        slots=settings.state_slots or slots,
        wanted_window_pages=window_pages,
    )


def _wanted_window_pages(budget: Budget, parallel: int) -> int:
    """For each sequence, its own window and the one at its prompt's end. With several, some of the way there too."""
    kept = 2 * (budget.reach + 2) * parallel + WAYPOINT_REACH // PAGE * (parallel > 1)
    return max(kept, budget.reach + ceil_div(budget.micro_batch, PAGE))


def remedy(device: Device) -> str:
    if device.is_gpu:
        return "lower -c (context=) or -ngl (gpu_layers=), or raise --n-cpu-moe for a mixture of experts"
    return "lower -c (context=), or use a smaller quantization"
