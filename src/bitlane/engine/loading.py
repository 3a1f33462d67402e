"""Bringing a model's weights to their devices."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor

from bitlane.backends import Device
from bitlane.files.gguf_file import StoredTensor
from bitlane.models.parameters import Need
from bitlane.progress import track
from bitlane.quants import Packed, weight_type
from bitlane.tensor import Buffer

GPU_READERS = 4  # a GPU takes bytes faster than one thread can page them in


def load_weights(needs: Sequence[Need], device_of: Callable[[Need], Device]) -> None:
    """A tensor that is needed twice on one device, as a tied head is, is loaded once."""
    users: dict[tuple[int, Device], list[Need]] = {}
    for need in needs:
        if need.source is not None:
            users.setdefault((need.identity, device_of(need)), []).append(need)
    pool = ThreadPoolExecutor(1 if all(device.shares_host_memory for _, device in users) else GPU_READERS)
    try:
        loaded = pool.map(lambda group: _loaded(group[0], device_of(group[0])), users.values())
        for memory, group in zip(track(loaded, "Loading weights", len(users)), users.values(), strict=True):
            for need in group:
                need.operand.buffer.back_with(memory)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


def _loaded(need: Need, device: Device) -> Buffer:
    assert need.source is not None
    if callable(need.source):
        operand = need.operand
        return device.load_weight(
            operand.format if isinstance(operand, Packed) else operand.dtype, need.source()
        ).buffer
    if not isinstance(need.source, StoredTensor):
        return device.upload(need.source).buffer
    blocks = need.source.blocks.reshape(*need.operand.shape[:-1], -1)
    weight = device.load_weight(weight_type(need.source.type), blocks)
    need.source.release()  # or the process would hold the file's pages beside the packed weights
    return weight.buffer
