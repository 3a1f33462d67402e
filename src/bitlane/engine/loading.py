"""Bringing a model's weights to their devices."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any

import numpy as np

from bitlane.backends import Device
from bitlane.backends.device import Pack
from bitlane.engine.budget import Budget
from bitlane.errors import OutOfMemory
from bitlane.files.gguf_file import StoredTensor
from bitlane.graph.crossings import bus_of
from bitlane.models.parameters import Need
from bitlane.progress import track
from bitlane.quants import Packed
from bitlane.tensor import Array, Buffer, Shape

GPU_READERS = 8  # a GPU takes bytes faster than one thread can page them in
EARLY_SHARE = 1 / 32  # a larger weight goes first, or one reader would be left with the head at the end

log = logging.getLogger("bitlane")


def load_weights(needs: Sequence[Need], budget: Budget) -> None:
    """A tensor that is needed twice on one device, as a tied head is, is loaded once."""
    device_of = budget.device_of
    users: dict[tuple[int, Device], list[Need]] = {}
    for need in needs:
        if need.source is not None:
            users.setdefault((need.identity, device_of(need)), []).append(need)
    total = sum(group[0].operand.nbytes for group in users.values())
    groups = sorted(users.values(), key=lambda group: group[0].operand.nbytes < EARLY_SHARE * total)
    for group in groups:
        for need in group if all(map(budget.widened_bytes, group)) else ():
            assert isinstance(need.operand, Packed)
            need.operand.widened_from = partial(_blocks, need.source, need.operand.shape)
    pool = ThreadPoolExecutor(1 if all(device.shares_host_memory for _, device in users) else GPU_READERS)
    packers = {device: device.packer() for device in budget.devices}
    refusals: list[OutOfMemory] = []

    def load(group: list[Need]) -> Buffer:
        device = device_of(group[0])
        memory = _loaded(group[0], device, packers[device])
        if (gpu := next(filter(None, map(budget.streamed_to, group)), None)) and not refusals:
            try:
                return bus_of(gpu).pin(budget.host, memory)
            except OutOfMemory as error:
                refusals.append(error)
        return memory

    try:
        for memory, group in zip(track(pool.map(load, groups), "Loading weights", len(groups)), groups, strict=True):
            for need in group:
                need.operand.buffer.back_with(memory)
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
    if refusals:
        log.warning(
            "the driver would not pin all of the CPU's weights, so they stream slowly; "
            "free some memory, or have the CPU read prompts itself with --no-op-offload"
        )


def _blocks(source: Any, shape: Shape) -> Array:
    blocks: Array = source() if callable(source) else source.blocks
    return blocks.reshape(*shape[:-1], -1)


def _loaded(need: Need, device: Device, pack: Pack) -> Buffer:
    source, operand = need.source, need.operand
    if isinstance(source, np.ndarray):
        return device.upload(source).buffer
    if not isinstance(operand, Packed):
        memory = device.load_weight(operand.dtype, _blocks(source, operand.shape)).buffer
    elif operand.widened_from:
        memory = device.widen(operand)
    else:
        memory = pack(operand.format, np.ascontiguousarray(_blocks(source, operand.shape))).buffer
    if isinstance(source, StoredTensor):
        source.release()  # or the process would hold the file's pages beside the packed weights
    return memory
