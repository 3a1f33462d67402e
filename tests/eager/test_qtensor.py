"""QTensor and bl.mul_mat from Python. tests/kernels covers the types and regimes."""

import copy
import pickle

import gguf
import numpy as np
import pytest
import torch

import bitlane as bl
from bitlane.harness.case import random_weights
from bitlane.harness.check import nmse

HOST_DEVICES = ["cpu", "gpu-sim", "reference"]
BOUND = 2e-4


def packed(type, *shape, device="cpu", seed=0):
    blocks, values = random_weights(type, shape, seed)
    return bl.QTensor.from_blocks(blocks, type, device=device), values


def normal(*shape):
    return np.random.default_rng(0).standard_normal(shape, np.float32)


@pytest.mark.parametrize("where", [*HOST_DEVICES, pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("type", "shape"), [("Q4_K", (2, 3, 5, 256)), ("Q4_K", (256,)), ("F16", (5, 7))])
def test_weights_come_back_as_they_went_in(type, shape, where):
    blocks, values = random_weights(type, shape)
    w = bl.QTensor.from_blocks(blocks, type).to(where)
    assert (w.shape, w.nbytes, w.type) == (shape, blocks.nbytes, type)
    np.testing.assert_array_equal(w.to_blocks(), blocks, strict=True)
    np.testing.assert_array_equal(w.dequantize(), values, strict=True)


def test_blocks_may_be_any_view_and_are_not_kept():
    blocks, values = random_weights("Q8_0", (6, 64))
    mine = blocks.copy()
    w = bl.QTensor.from_blocks(mine[::-2], gguf.GGMLQuantizationType.Q8_0)
    mine[:] = 0
    np.testing.assert_array_equal(w.dequantize(), values[::-2])


def test_float_weights_may_come_as_floats():
    values = normal(3, 5).astype(np.float16)
    np.testing.assert_array_equal(bl.QTensor.from_blocks(values, "F16").dequantize(), values)


def test_pickles_hold_blocks_and_public_names():
    w, values = packed("IQ3_S", 4, 256)
    assert b"bitlane." not in pickle.dumps(w)
    for twin in (pickle.loads(pickle.dumps(w)), copy.deepcopy(w)):
        np.testing.assert_array_equal(twin.dequantize(), values)


def test_a_files_tensors_are_qtensors(data):
    tensors = bl.read_gguf(data / "qwen35-mixed.gguf").tensors
    for theirs in gguf.GGUFReader(data / "qwen35-mixed.gguf").tensors:
        expected = gguf.dequantize(theirs.data, theirs.tensor_type)
        np.testing.assert_array_equal(tensors[theirs.name].dequantize(), expected)


@pytest.mark.parametrize("where", HOST_DEVICES)
def test_mul_mat_takes_any_batch_shape_and_strides(where):
    w, values = packed("Q4_K", 40, 256, device=where)
    for x in (normal(256), normal(3, 2, 256).swapaxes(0, 1), normal(256, 5).T, normal(5, 512)[::-1, ::2]):
        out = bl.mul_mat(w, x)
        assert out.shape == (*x.shape[:-1], 40)
        assert nmse(out, x @ values.T) < BOUND
    assert bl.mul_mat(w, normal(0, 256)).shape == (0, 40)


def test_dense_weights_may_be_any_view():
    w, x = normal(90, 70).T[::2], normal(9, 90)
    assert nmse(bl.mul_mat(w, x), x @ w.T) < 1e-10
    np.testing.assert_array_equal(bl.mul_mat(normal(4, 0), normal(3, 0)), np.zeros((3, 4)))


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_a_torch_tensor_keeps_its_type(where, dtype):
    w, values = packed("Q4_K", 40, 256, device=where)
    x = torch.from_numpy(normal(3, 256)).to(where, dtype)
    out = bl.mul_mat(w, x)
    assert (out.dtype, out.device) == (dtype, x.device)
    assert nmse(out.float().cpu().numpy(), x.float().cpu().numpy() @ values.T) < BOUND


@pytest.mark.parametrize("dtype", [np.int32, np.int64])
def test_experts_pick_a_matrix_for_each_token(dtype):
    w, values = packed("Q4_0", 4, 40, 64)
    ids, x = np.array([[3, 0], [1, 1], [0, 2]], dtype), normal(3, 64)
    assert nmse(bl.mul_mat(w, x, experts=ids), np.einsum("turk,tk->tur", values[ids], x)) < BOUND
    x = normal(3, 2, 64)
    assert nmse(bl.mul_mat(w, x, experts=ids), np.einsum("turk,tuk->tur", values[ids], x)) < BOUND


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_qtensors_join_by_rows_or_blocks(axis):
    (a, a_values), (b, b_values) = packed("IQ2_XS", 5, 256), packed("IQ2_XS", 5, 256, seed=1)
    np.testing.assert_array_equal(bl.concat([a, b], axis=axis).dequantize(), np.concatenate([a_values, b_values], axis))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda w: bl.QTensor.from_blocks(np.zeros((2, 35), np.uint8), "Q8_0"), "not whole Q8_0 blocks"),
        (lambda w: bl.QTensor.from_blocks(np.zeros((2, 34), np.float32), "Q8_0"), "uint8"),
        (lambda w: bl.QTensor.from_blocks(np.zeros((2, 34), np.uint8), "Q9"), "unknown weight type"),
        (lambda w: w.to("tpu"), "unknown device"),
        (lambda w: bl.mul_mat(w, normal(2, 32)), "last axes"),
        (lambda w: bl.mul_mat(w, np.ones(64)), "float64"),
        (lambda w: bl.mul_mat(w, normal(64), experts=np.array([0])), "experts, rows, k"),
        (lambda w: bl.mul_mat(packed("Q4_0", 2, 4, 64)[0], normal(64), experts=np.array([2])), "no expert 2"),
        (lambda w: bl.concat([w, packed("Q8_0", 4, 64)[0]]), "one type"),
        (lambda w: bl.concat([w, normal(4, 64)]), "plain array"),
        (lambda w: bl.concat([w, packed("Q4_0", 4, 32)[0]]), "other axes"),
        (lambda w: bl.copy(w, normal(4, 64)), "packed blocks"),
        (lambda w: w[0], "no views"),
    ],
)
def test_bad_input_is_refused(call, message):
    with pytest.raises(bl.BitlaneError, match=message):
        call(packed("Q4_0", 4, 64)[0])
