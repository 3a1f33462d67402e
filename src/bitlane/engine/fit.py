"""Weighing a model against memory: its context, what goes to which GPU, and how large its pools are."""

import logging
import operator
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import replace
from itertools import accumulate

from bitlane.backends import Device
from bitlane.backends.registry import further_gpus
from bitlane.engine.budget import CPU_PARALLEL, GPU_PARALLEL, Budget
from bitlane.engine.prefix_cache import WAYPOINT_REACH
from bitlane.engine.scheduler import checkpoints_for
from bitlane.engine.settings import Settings
from bitlane.errors import BitlaneError, OutOfMemory
from bitlane.graph.select import WIDEN
from bitlane.models.parameters import Use
from bitlane.ops.batch import PAGE
from bitlane.tensor import ceil_div

# A default context is the largest of these that leaves half of the spare memory alone.
DEFAULT_CONTEXTS = (32768, 16384, 8192, 4096)
# Where weights go to the CPU none is spare. Then the cache may take a share of the GPUs, for a long prompt and a reply.
SPILLED_CONTEXT, CACHE_SHARE = 32768 + 4096, 1 / 3
# Beyond what one sequence needs, the pools take at most this share of the spare memory; more if `parallel` is given.
POOL_SHARE, ASKED_POOL_SHARE, STATES_OF_POOL = 1 / 4, 3 / 4, 2 / 3
MOST_POOL_TOKENS = 2**21

HOST_REMEDY = "lower -c (context=), or use a smaller quantization"
GPU_REMEDY = "lower -c (context=), or leave out -ngl (gpu_layers=) and --strict, so that the CPU takes the rest"

log = logging.getLogger("bitlane")


class _Rooms(dict[Device, int]):
    """The memory that a model may take on each device, as it was when first asked."""

    def __init__(self, settings: Settings) -> None:
        self._cap = settings.gpu_bytes

    def __missing__(self, device: Device) -> int:
        self[device] = device.free_memory()
        if device.is_gpu and self._cap is not None:
            self[device] = max(0, min(self[device], self._cap - device.opening_bytes))
        return self[device]

    def on_gpus(self, budget: Budget) -> bool:
        return all(budget.bytes_on(gpu) <= self[gpu] for gpu in budget.gpus)

    def claims(self, budget: Budget) -> Iterator[tuple[list[Device], int, int]]:
        """For each memory: those that use it, the bytes that they need, and those that it has."""
        needed = {device: budget.bytes_on(device) for device in budget.devices}
        if len(sharing := [d for d in needed if d is budget.host or d.is_integrated]) > 1:
            # The firmware may set some aside for the GPU, which the host does not count.
            yield sharing, sum(needed[device] for device in sharing), max(self[device] for device in sharing)
        yield from (([device], nbytes, self[device]) for device, nbytes in needed.items())

    def spare(self, budget: Budget) -> dict[Device, int]:
        claims = [(users, (room - needed) // len(users)) for users, needed, room in self.claims(budget)]
        return {device: min(share for users, share in claims if device in users) for device in budget.devices}


def fit(wanted: Budget, settings: Settings) -> Budget:
    """Shorten the context, take more GPUs, and then move weights to the CPU, as far as `settings` leave that open."""
    rooms, contexts = _Rooms(settings), [wanted.context]
    if settings.context is None and wanted.has_cache:
        contexts = [min(context, wanted.context) for context in DEFAULT_CONTEXTS]
    budget = _spread(replace(wanted, context=contexts[-1]), settings, rooms)
    takes_more = settings.device == "auto" and budget.gpu_layers and settings.tensor_split is None
    others = further_gpus(budget.gpus[0]) if takes_more else iter(())
    while not rooms.on_gpus(budget) and (gpu := next(others, None)):
        budget = _spread(replace(budget, gpus=(*budget.gpus, gpu)), settings, rooms)

    if rooms.on_gpus(budget) or rooms.on_gpus(budget := _frugal(budget, settings, rooms)):
        least = rooms.spare(budget)
        longer = (_spread(replace(budget, context=context), settings, rooms) for context in contexts[:-1])
        budget = next((b for b in longer if all(2 * n >= least[d] for d, n in rooms.spare(b).items())), budget)
    else:
        budget = _spilled(budget, wanted.context if len(contexts) > 1 else 0, settings, rooms)

    host, widened = budget.host, replace(budget, widens=WIDEN not in settings.disabled)
    if 2 * rooms.spare(widened)[host] >= rooms.spare(budget)[host]:
        budget = widened
    for users, needed, room in rooms.claims(budget):
        if needed > room:
            raise OutOfMemory(users[-1].name, needed, room, GPU_REMEDY if users[-1].is_gpu else HOST_REMEDY)
    _warn_of_spills(budget, wanted)
    return _with_pools(budget, settings, rooms.spare(budget))


def _spread(budget: Budget, settings: Settings, rooms: _Rooms) -> Budget:
    """Over its GPUs: by the given shares of the layers, or else so that each is about as full as the others."""
    gpus, layers = budget.gpus, budget.layers
    if settings.tensor_split is not None and gpus:
        shares = [*settings.tensor_split, *[0] * (len(gpus) - len(settings.tensor_split))]
        if any(shares[len(gpus) :]):
            named = ", ".join(gpu.name for gpu in gpus)
            raise BitlaneError(f"-ts (tensor_split=) has shares for more GPUs than {named}; name all with --device")
        ends = list(accumulate(shares[: len(gpus)]))
        return replace(budget, starts=tuple(layers - round(budget.gpu_layers * (1 - e / ends[-1])) for e in ends[:-1]))
    if len(gpus) < 2:
        return budget

    budget = replace(budget, starts=())
    for _ in gpus[1:]:
        budget = replace(budget, starts=(*budget.starts, _next_start(budget, rooms)))
    return budget


def _next_start(budget: Budget, rooms: _Rooms) -> int:
    """Where the first GPU that has no end yet should hand over. The next one stands in for all that follow."""
    own, *later = budget.gpus[len(budget.starts) :]

    def fullness(start: int) -> tuple[float, float]:
        trial = replace(budget, starts=(*budget.starts, start))
        return trial.bytes_on(own) / max(1, rooms[own]), trial.bytes_on(later[0]) / max(
            1, sum(map(rooms.__getitem__, later))
        )

    starts = range(max(budget.starts, default=0), budget.layers + 1)
    crossing = bisect_left(starts, True, key=lambda start: operator.ge(*fullness(start)))
    return min(starts[max(0, crossing - 1) : crossing + 1], key=lambda start: max(fullness(start)))


def _may_spill(settings: Settings) -> bool:
    return settings.gpu_layers is None and not settings.is_strict


def _frugal(budget: Budget, settings: Settings, rooms: _Rooms) -> Budget:
    """Without what a GPU misses least: the states at waypoints, and the embeddings unless the head reads them too."""
    tables = {need.identity for need in budget.needs if need.use is Use.TABLE and need.layer == 0}
    tied = {need.identity for need in budget.needs if need.use is Use.MATRIX}
    cpu_tables = _may_spill(settings) and not tables <= tied
    return _spread(replace(budget, waypoints=False, cpu_tables=cpu_tables), settings, rooms)


def _retreats(budget: Budget, settings: Settings) -> list[Budget]:
    """Each needs less of the GPUs than the one before. Experts leave first, then the other matrices, then the pools."""
    steps = [budget]

    def go_through(field: str, values: range) -> None:
        steps.extend([replace(steps[-1], **{field: value}) for value in values])  # type: ignore[arg-type]

    if _may_spill(settings):
        go_through(
            "cpu_expert_layers", range(budget.cpu_expert_layers + 1, (budget.layers + 1) * budget.has(Use.EXPERTS))
        )
        go_through("gpu_layers", range(budget.gpu_layers - 1, 0, -1))
    go_through("cpu_pool_layers", range(1, budget.layers - steps[-1].gpu_layers + 1))
    steps.append(replace(steps[-1], streams=False))
    return [*steps, replace(steps[-1], gpu_layers=0)] if _may_spill(settings) else steps


def _spilled(budget: Budget, longest_default: int, settings: Settings, rooms: _Rooms) -> Budget:
    """For a model that its GPUs cannot hold. With no `longest_default`, the context is settled."""
    page = sum(need.operand.nbytes for need in budget.needs if need.use is Use.CACHE)
    share = CACHE_SHARE * sum(rooms[gpu] for gpu in budget.gpus) * _may_spill(settings)
    longer = (min(context, longest_default) for context in (SPILLED_CONTEXT, *DEFAULT_CONTEXTS[:-1]))
    contexts = [context for context in longer if context > budget.context and page * context / PAGE < share]
    budget = replace(budget, more_slots=int(settings.parallel or 1) - 1 if _may_spill(settings) else 0)
    for context in (*contexts, budget.context):
        steps = _retreats(replace(budget, context=context), settings)
        first = bisect_left(steps, True, key=lambda step: rooms.on_gpus(_spread(step, settings, rooms)))
        found = _spread(steps[min(first, len(steps) - 1)], settings, rooms)
        if min(rooms.spare(found).values()) >= 0:
            break
    return found


def _warn_of_spills(budget: Budget, wanted: Budget) -> None:
    gpus, layers = " and ".join(gpu.name for gpu in budget.gpus), budget.layers
    if budget.gpu_layers < wanted.gpu_layers:
        log.warning(f"only {budget.gpu_layers} of {layers} layers fit on {gpus}; the rest run on the CPU")
    elif (spilled := budget.cpu_expert_layers) > wanted.cpu_expert_layers:
        log.warning(f"the experts of only {layers - spilled} of {layers} layers fit on {gpus}; the rest run on the CPU")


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

    parallel = int(settings.parallel or (GPU_PARALLEL if budget.gpu_layers else CPU_PARALLEL))
    slots = budget.slots + grow(Use.STATE, 1 + parallel + checkpoints_for(parallel) - budget.slots, STATES_OF_POOL)
    parallel = int(settings.parallel or min(parallel, slots - budget.kept_slots))
    wanted_pages = min(parallel * budget.pages, max(budget.pages, MOST_POOL_TOKENS // PAGE))
    most_window_pages = min(_wanted_window_pages(budget, parallel), wanted_pages) * budget.has(Use.WINDOW)
    window_pages = budget.window_pages + grow(Use.WINDOW, most_window_pages - budget.window_pages, STATES_OF_POOL)
    tokens = (budget.pages + grow(Use.CACHE, wanted_pages - budget.pages, 1)) * PAGE
    return replace(
        budget,
        parallel=parallel,
        pool_tokens=settings.pool_tokens or tokens,
        more_slots=(settings.state_slots or slots) - budget.kept_slots - 1,
        wanted_window_pages=window_pages,
    )


def _wanted_window_pages(budget: Budget, parallel: int) -> int:
    """For each sequence, its own window and the one at its prompt's end. With several, some of the way there too."""
    kept = 2 * (budget.reach + 2) * parallel + WAYPOINT_REACH // PAGE * (parallel > 1)
    return max(kept, budget.reach + ceil_div(budget.micro_batch, PAGE))
