"""Every device's own layout is lossless and compact."""

import numpy as np
import pytest

import bitlane as bl
from bitlane.quants import FORMATS

each_format = pytest.mark.parametrize("format", FORMATS.values(), ids=str)


@each_format
def test_any_bytes_survive_packing_and_decode_as_gguf_does(device, format):
    blocks = np.random.default_rng(0).integers(0, 256, (2, 19, 9 * format.block_bytes), np.uint8)
    weight = bl.QTensor.from_blocks(blocks, format.name, device=device.name)
    np.testing.assert_array_equal(weight.to_blocks(), blocks)
    with np.errstate(all="ignore"):
        np.testing.assert_array_equal(weight.dequantize(), format.decode(blocks))


@each_format
def test_packed_weights_are_hardly_larger_than_the_file(device, format):
    weight = device.pack(format, np.zeros((32, format.row_bytes(256)), np.uint8))
    assert weight.buffer.nbytes <= 1.05 * weight.nbytes


@pytest.mark.parametrize(
    ("type", "k"), [("MXFP4", 2880), ("Q8_0", 1472), ("Q8_0", 1856), ("Q8_0", 704), ("Q5_0", 2688), ("Q4_0", 1856)]
)
def test_rows_of_real_models_that_end_within_a_tile_cost_little(device, type, k):
    weight = device.pack(FORMATS[type], np.zeros((256, FORMATS[type].row_bytes(k)), np.uint8))
    assert weight.buffer.nbytes <= 1.05 * weight.nbytes


@pytest.mark.parametrize(
    ("type", "block", "first_weights"),
    [
        ("Q1_0", [0x00, 0x38, 0b1101, *[0] * 15], [0.5, -0.5, 0.5, 0.5, -0.5]),
        ("Q2_0", [0x00, 0x38, 0b11_10_01_00, 1, *[0] * 14], [-0.5, 0, 0.5, 1, 0]),
        ("F8_E4M3", [0x38, 0xFE, 0x01, 0x7F, 0xFF], [1, -448, 2**-9, np.nan, np.nan]),
    ],
)
def test_types_that_gguf_cannot_decode(device, type, block, first_weights):
    weight = bl.QTensor.from_blocks(np.uint8([block]), type, device=device.name)
    np.testing.assert_array_equal(weight.dequantize()[0, :5], first_weights)
