"""Every device's own layout is lossless and compact."""

import numpy as np
import pytest

import bitlane as bl
from bitlane.quants import FORMATS

pytestmark = pytest.mark.parametrize("format", FORMATS.values(), ids=str)


def test_any_bytes_survive_packing_and_decode_as_gguf_does(device, format):
    blocks = np.random.default_rng(0).integers(0, 256, (2, 19, 9 * format.block_bytes), np.uint8)
    weight = bl.QTensor.from_blocks(blocks, format.name, device=device.name)
    np.testing.assert_array_equal(weight.to_blocks(), blocks)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(weight.dequantize(), format.decode(blocks))


def test_packed_weights_are_hardly_larger_than_the_file(device, format):
    weight = device.pack(format, np.zeros((32, format.row_bytes(256)), np.uint8))
    assert weight.buffer.nbytes <= 1.05 * weight.nbytes
