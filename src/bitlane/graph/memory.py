"""Planning memory: transients whose lives do not overlap share the bytes of one arena."""

from collections.abc import Iterable, Sequence

from bitlane.backends import Device
from bitlane.backends.gpu.bus import Bus
from bitlane.tensor import ALIGNMENT, Buffer, Role, round_up


def plan_arena(uses: Sequence[Iterable[Buffer]]) -> tuple[dict[Buffer, int], int]:
    """From the buffers that each step touches, to each transient's offset and the arena's size."""
    transients = [[buffer for buffer in step if buffer.role is Role.TRANSIENT] for step in uses]
    last_use = {buffer: index for index, step in enumerate(transients) for buffer in step}
    offsets: dict[Buffer, int] = {}
    live: list[tuple[int, int, int]] = []  # (start, end, last use), by start
    size = 0
    for index, step in enumerate(transients):
        for buffer in step:
            if buffer in offsets:
                continue
            live = [entry for entry in live if entry[2] >= index]
            needed, start, at = round_up(buffer.nbytes, ALIGNMENT), 0, 0
            while at < len(live) and live[at][0] - start < needed:  # the first gap that fits
                start, at = live[at][1], at + 1
            live.insert(at, (start, start + needed, last_use[buffer]))
            offsets[buffer], size = start, max(size, start + needed)
    return offsets, size


class Arenas:
    """The memory that programs share if they never run at once."""

    def __init__(self) -> None:
        self._latest: dict[tuple[Device, str, bool], Buffer] = {}

    def reserve(self, device: Device, nbytes: int, use: str = "transients", bus: Bus | None = None) -> Buffer:
        """With a `bus`, host memory that GPUs reach. Programs that were linked to an outgrown arena keep it."""
        key = device, use, bus is not None
        if key not in self._latest or self._latest[key].nbytes < nbytes:
            self._latest[key] = bus.allocate(device, nbytes) if bus else device.allocate(nbytes, Role.PORT)
        return self._latest[key]
