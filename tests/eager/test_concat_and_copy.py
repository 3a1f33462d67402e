"""The Python side of bl.concat and bl.copy. tests/kernels covers the layouts."""

import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
import torch

import bitlane as bl

TORCH_DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def counting(*shape, dtype=np.float32):
    return np.arange(np.prod(shape)).astype(dtype).reshape(shape)


def test_concat_makes_an_array_or_fills_out():
    state, tokens = counting(50, 3), counting(7, 50)
    expected = np.concatenate([state, tokens.T], axis=1)
    np.testing.assert_array_equal(bl.concat([state, tokens.T], axis=1), expected, strict=True)
    out = np.zeros((50, 20), np.float32)[::-1, ::2]
    assert bl.concat((state, tokens.T), axis=-1, out=out) is out
    np.testing.assert_array_equal(out, expected)


@pytest.mark.parametrize("dtype", [bool, np.int16, np.float64, ml_dtypes.bfloat16, ">f4", "M8[s]"], ids=str)
def test_any_type_is_joined_as_it_is(dtype):
    a = counting(4, 6, dtype=dtype)
    assert bl.concat([a, a[::-1]]).tobytes() == a.tobytes() + a[::-1].tobytes()


def test_one_program_serves_every_alignment():
    raw = counting(200, dtype=np.uint8)
    for shift in range(20):
        source = raw[shift : shift + 128].view(np.float32)
        assert bl.copy(source, np.empty(32, np.float32)).tobytes() == source.tobytes()


def test_empty_arrays_and_scalars():
    assert bl.concat([np.empty((0, 3)), np.empty((0, 3))]).shape == (0, 3)
    np.testing.assert_array_equal(bl.concat([np.empty((2, 0)), np.ones((2, 2))], axis=1), np.ones((2, 2)))
    assert bl.copy(np.array(3, np.int32), np.zeros((), np.float16)) == 3


@pytest.mark.parametrize(
    ("source", "destination"),
    [(np.s_[1:], np.s_[:-1]), (np.s_[:-1], np.s_[1:]), (np.s_[::-1], np.s_[:]), (np.s_[:150], np.s_[149:299])],
)
def test_overlapping_copies_give_what_numpy_does(source, destination):
    ours, theirs = counting(300, 200), counting(300, 200)
    bl.copy(ours[source], ours[destination])
    theirs[destination] = theirs[source]
    np.testing.assert_array_equal(ours, theirs)


def test_concat_may_write_over_its_parts():
    a = counting(6, 4)
    expected = np.concatenate([a[3:], a[:3]])
    np.testing.assert_array_equal(bl.concat([a[3:], a[:3]], out=a), expected)


def read_only(array):
    array.flags.writeable = False
    return array


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda out: bl.concat([], out=out), "at least one"),
        (lambda out: bl.concat([counting(2, 3), counting(2, 4)], out=out), "other axes"),
        (lambda out: bl.concat([counting(2, 3)] * 2, axis=2, out=out), "out of range"),
        (lambda out: bl.concat([counting(2, 3)] * 2, axis=None, out=out), "whole number"),
        (lambda out: bl.concat([counting(2, 3)] * 3, out=out), "out has shape"),
        (lambda out: bl.concat([counting(2, 3), counting(2, 3, dtype=int)], out=out), "one dtype"),
        (lambda out: bl.concat([[1, 2], [3]], out=out), "not list"),
        (lambda out: bl.concat([np.array([None])]), "Python objects"),
        (lambda out: bl.copy(counting(5), out), "element counts"),
        (lambda out: bl.copy(counting(12, dtype=float), out), "converts only"),
        (lambda out: bl.copy(counting(12), read_only(out[:])), "read-only"),
        (lambda out: bl.copy(torch.ones(12), torch.ones(1).expand(12)), "broadcast"),
        (lambda out: bl.copy(torch.ones(12, requires_grad=True), out), "requires grad"),
        (lambda out: bl.copy(torch.ones(12, device="meta"), out), "meta"),
        (lambda out: bl.copy(torch.ones(12).to_sparse(), out), "dense"),
    ],
)
def test_bad_input_is_refused_before_anything_is_written(call, message):
    out = np.zeros((4, 3), np.float32)
    with pytest.raises(bl.BitlaneError, match=message):
        call(out)
    assert not out.any()


@pytest.mark.parametrize("where", TORCH_DEVICES)
def test_torch_tensors_come_back_as_tensors(where):
    state, tokens = torch.randn(64, 3, device=where).bfloat16(), torch.randn(40, 64, device=where).bfloat16()
    joined = bl.concat([state, tokens.T], axis=1)
    assert torch.equal(joined, torch.cat([state, tokens.T], 1))
    version = state._version
    assert bl.copy(joined[:, -3:], state) is state
    assert torch.equal(state, tokens[-3:].T)
    assert state._version > version


@pytest.mark.gpu
def test_work_follows_the_callers_stream():
    with torch.cuda.stream(torch.cuda.Stream()):
        source, out = torch.zeros(1000, device="cuda"), torch.zeros(1000, device="cuda")
        bl.copy(source, out)
        torch.cuda._sleep(50_000_000)
        assert bl.copy(source.add_(1), out).sum() == 1000


@pytest.mark.gpu
def test_cupy_arrays_with_negative_strides():
    import cupy

    a = counting(40, 30)
    on_gpu = cupy.asarray(a)
    joined = bl.concat([on_gpu[::-1, ::-1], on_gpu], axis=1)
    np.testing.assert_array_equal(joined.get(), np.concatenate([a[::-1, ::-1], a], axis=1))
    with pytest.raises(bl.BitlaneError, match="one device"):
        bl.concat([a, on_gpu])


def transposes_right(seed):
    a = counting(700, 600) + seed
    return all(np.array_equal(bl.copy(a.T, np.empty((600, 700), np.float32)), a.T) for _ in range(5))


def test_threads_may_call_at_once():
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(transposes_right, range(8)))


def test_a_forked_child_may_call():
    assert transposes_right(0)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert pool.apply_async(transposes_right, (1,)).get(timeout=60)
