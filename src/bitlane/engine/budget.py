"""Weighing a model against memory: how long a context it gets, and which of its layers go to the GPU."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from bitlane.backends import Device
from bitlane.engine.settings import Settings
from bitlane.engine.snapshots import SNAPSHOTS
from bitlane.errors import OutOfMemory
from bitlane.models.parameters import Need, Use
from bitlane.ops.attention import CACHE_TILE
from bitlane.tensor import F32, ceil_div

# A default context is the largest of these that leaves half of the spare memory alone.
DEFAULT_CONTEXTS = (32768, 16384, 8192, 4096)
REPACKING = 1.05  # the most that a device's layout adds to weights
LIVE_ACTIVATIONS = 4  # of the widest kind, at any one time
GPU_OVERHEAD = 512 << 20  # kernels, cuBLAS, and weights decoded for it

log = logging.getLogger("bitlane")


@dataclass(frozen=True)
class Budget:
    needs: Sequence[Need]  # of the model with caches of one tile
    gpu: Device | None
    host: Device
    context: int
    gpu_layers: int  # the last ones, as in llama.cpp
    cpu_expert_layers: int  # the first ones
    micro_batch: int

    @property
    def layers(self) -> int:
        return self.needs[-1].layer + 1

    def device_of(self, need: Need) -> Device:
        held_back = need.use is Use.EXPERTS and need.layer < self.cpu_expert_layers
        return self.gpu if self.gpu and not held_back and need.layer >= self.layers - self.gpu_layers else self.host

    def bytes_on(self, device: Device) -> int:
        """An estimate, on the high side."""
        here = [need for need in self.needs if self.device_of(need) is device]
        if not here:
            return 0
        factors = {Use.CACHE: ceil_div(self.context, CACHE_TILE), Use.STATE: 1 + SNAPSHOTS}
        # A tied head has the embedding's name, and shares its memory.
        sizes = {need.operand.buffer.name: need.operand.nbytes * factors.get(need.use, REPACKING) for need in here}
        widest = max(need.operand.shape[-1] for need in here)
        activations = LIVE_ACTIVATIONS * min(self.micro_batch, self.context) * widest * F32.itemsize
        return int(sum(sizes.values())) + activations + GPU_OVERHEAD * (not device.shares_host_memory)

    def __str__(self) -> str:
        if not self.gpu or not self.gpu_layers:
            return f"{self.host} ({self.host.description})"
        split = f", {self.gpu_layers} of {self.layers} layers" if self.gpu_layers < self.layers else ""
        return f"{self.gpu} ({self.gpu.description}){split}"


def fit(wanted: Budget, settings: Settings) -> Budget:
    """Shorten the context, and then move layers to the CPU, as far as `settings` leave them open."""
    free = {device: device.free_memory() for device in (wanted.gpu, wanted.host) if device}
    budget = wanted
    if settings.context is None and any(need.use is Use.CACHE for need in wanted.needs):
        *longer, budget = (replace(wanted, context=min(context, wanted.context)) for context in DEFAULT_CONTEXTS)
        halfway = {device: (budget.bytes_on(device) + room) / 2 for device, room in free.items()}
        budget = next((b for b in longer if all(b.bytes_on(d) <= room for d, room in halfway.items())), budget)
    if budget.gpu and settings.gpu_layers is None and not settings.is_strict:
        gpu = budget.gpu
        while budget.bytes_on(gpu) > free[gpu]:
            budget = replace(budget, gpu_layers=budget.gpu_layers - 1)
    for device, room in free.items():
        if (needed := budget.bytes_on(device)) > room:
            raise OutOfMemory(device.name, needed, room, remedy(device))
    if budget.gpu_layers < wanted.gpu_layers:
        log.warning(f"only {budget.gpu_layers} of {budget.layers} layers fit on {budget.gpu}; the rest run on the CPU")
    return budget


def remedy(device: Device) -> str:
    if device.is_gpu:
        return "lower -c (context=) or -ngl (gpu_layers=), or raise --n-cpu-moe for a mixture of experts"
    return "lower -c (context=), or use a smaller quantization"
