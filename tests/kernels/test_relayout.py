"""Weights that the CPU has packed become, on the GPU, what the GPU would have packed."""

from dataclasses import replace

import numpy as np
import pytest

from bitlane.backends import open_device
from bitlane.backends.gpu.relayout import relayout
from bitlane.quants import FORMATS, Family
from bitlane.tensor import U8, Role, Tensor

QUANTIZED = [format for format in FORMATS.values() if format.family is not Family.FLOAT]


def whole(buffer):
    return Tensor.dense(buffer, (buffer.nbytes,), U8)


def moved(gpu, cpu, format, blocks, ids=None):
    on_host = cpu.pack(format, blocks)
    weight = replace(on_host, buffer=gpu.allocate(gpu.packed_bytes(on_host), Role.WEIGHT))
    gpu.execute(relayout(gpu, cpu, weight, gpu.upload(cpu.download(whole(on_host.buffer))), ids))
    return weight


@pytest.mark.parametrize("format", QUANTIZED, ids=str)
def test_any_bytes_arrive(gpu, format):
    cpu, rng = open_device("cpu"), np.random.default_rng(0)
    blocks = rng.integers(0, 256, (2, 43, format.row_bytes(512)), np.uint8)
    np.testing.assert_array_equal(gpu.unpack(moved(gpu, cpu, format, blocks)), blocks)


@pytest.mark.parametrize("type", ["Q4_0", "Q8_0", "MXFP4"])
def test_rows_may_end_within_a_tile(gpu, cpu, type):
    format = FORMATS[type]
    blocks = np.random.default_rng(0).integers(0, 256, (3, 5, format.row_bytes(288)), np.uint8)
    np.testing.assert_array_equal(gpu.unpack(moved(gpu, cpu, format, blocks)), blocks)


def test_only_the_chosen_experts_are_read(gpu):
    format, ids = FORMATS["Q4_K"], gpu.upload(np.int32([*[3] * 40, -1, 99, 1]))
    blocks = np.random.default_rng(0).integers(1, 256, (5, 16, format.row_bytes(256)), np.uint8)
    arrived = gpu.unpack(moved(gpu, open_device("cpu"), format, blocks, ids))
    assert [(got == want).all() for got, want in zip(arrived, blocks, strict=True)] == [0, 1, 0, 1, 0]
