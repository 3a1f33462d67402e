"""Giving memory to all that a model needs."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from bitlane.backends import Device
from bitlane.files.gguf_file import StoredTensor
from bitlane.models.parameters import Need, Use
from bitlane.progress import track
from bitlane.quants import weight_type
from bitlane.tensor import ALIGNMENT, Buffer, Role, round_up

GPU_READERS = 4  # a GPU takes bytes faster than one thread can page them in


def load_weights(needs: Sequence[Need], device_of: Callable[[Need], Device]) -> None:
    """A tensor that is needed twice on one device, as a tied head is, is loaded once."""
    users: dict[tuple[str, Device], list[Need]] = {}
    for need in needs:
        if need.use is not Use.STATE:
            users.setdefault((need.operand.buffer.name, device_of(need)), []).append(need)
    pool = ThreadPoolExecutor(1 if all(device.shares_host_memory for _, device in users) else GPU_READERS)
    try:
        loaded = pool.map(lambda group: _loaded(group[0], device_of(group[0])), users.values())
        for memory, group in zip(track(loaded, "Loading weights", len(users)), users.values(), strict=True):
            for need in group:
                need.operand.buffer.back_with(memory)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _loaded(need: Need, device: Device) -> Buffer:
    if need.source is None:
        return device.allocate(need.operand.nbytes, Role.STATE)
    if not isinstance(need.source, StoredTensor):
        return device.upload(need.source).buffer
    blocks = need.source.blocks.reshape(*need.operand.shape[:-1], -1)
    weight = device.load_weight(weight_type(need.source.type), blocks)
    need.source.release()  # or the process would hold the file's pages beside the packed weights
    return weight.buffer


def allocate_states(needs: Sequence[Need], device_of: Callable[[Need], Device]) -> dict[Device, Buffer]:
    """All the recurrent state of a device lies in one buffer, so that a snapshot is one copy."""
    parts: dict[Device, list[Buffer]] = {}
    for need in needs:
        if need.use is Use.STATE:
            parts.setdefault(device_of(need), []).append(need.operand.buffer)
    wholes = {}
    for device, buffers in parts.items():
        sizes = [round_up(buffer.nbytes, ALIGNMENT) for buffer in buffers]
        wholes[device] = whole = device.allocate(sum(sizes), Role.STATE)
        for index, buffer in enumerate(buffers):
            buffer.back_with(Buffer(buffer.nbytes, Role.STATE, whole.device, whole.address + sum(sizes[:index]), whole))
    return wholes
