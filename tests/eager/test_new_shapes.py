"""concat and copy take shapes that they have not seen without a plan."""

import itertools
import math
from unittest import mock

import ml_dtypes
import numpy as np
import pytest
import torch

import bitlane as bl
from bitlane._executor import Copy
from bitlane.backends import open_device
from bitlane.backends.gpu.copies.unplanned import launches
from bitlane.graph import Plan

TYPES = ["u1", "f2", "V3", "f4", "f8", "c16"]
CONVERTIBLE = ["f4", "f2", "i4", ml_dtypes.bfloat16]


@pytest.fixture
def plans():
    with mock.patch("bitlane.eager.call.Plan", wraps=Plan) as made:
        yield made


def random_shape(rng):
    small, medium, long = (1, 6), (14, 140), (200, 3000)
    kinds = [[], [small] * 3, [medium] * 2, [long, small], [small, long], [small, medium, medium], [(1, 3)] * 11]
    kinds += [[(300, 700)] * 2, [(2, 3)] * 10, [(0, 2), small]]
    return tuple(rng.integers(*bounds).item() for bounds in kinds[rng.integers(len(kinds))])


def random_view(rng, shape, dtype, steps=(-1, 2)):
    """The view, and all the bytes under and around it. Any of them are a small number of any type."""
    axes, dtype = len(shape), np.dtype(dtype)
    order = rng.permutation(axes) if rng.random() < 0.5 else np.arange(axes)
    step = np.where(rng.random(axes) < 0.3 / max(1, axes), rng.choice(steps, axes), 1)
    stored = np.array(shape, int) * np.maximum(1, abs(step)) + (rng.random(axes) < 0.2)
    shift = rng.integers(16) * (rng.random() < 0.2)
    raw = np.resize(rng.integers(0x3C, 0x44, 1009, np.uint8), shift + math.prod(stored) * dtype.itemsize + 64)
    whole = raw[shift:-64].view(dtype).reshape(stored[order]).transpose(np.argsort(order))
    view = whole[(*(slice(None, None, s or 1) for s in step), ...)]
    view = view[(*(slice(n if s else min(n, 1)) for n, s in zip(shape, step, strict=True)), ...)]
    return view if step.all() else np.broadcast_to(view, shape), raw


def twin_destinations(rng, shape, dtype):
    seed = rng.integers(1 << 32)
    return [random_view(np.random.default_rng(seed), shape, dtype) for _ in range(2)]


@pytest.mark.parametrize("seed", range(4))
def test_concat_of_random_views_agrees_with_numpy(seed, plans):
    rng = np.random.default_rng(seed)
    for _ in range(60):
        shape, dtype = random_shape(rng) or (5,), rng.choice(TYPES)
        axis = rng.integers(len(shape)).item()
        extents = rng.permutation([shape[axis], *rng.integers(0, 5, rng.choice([0, 1, 3, 20]))]).tolist()
        parts = [random_view(rng, (*shape[:axis], n, *shape[axis + 1 :]), dtype, (-1, 0, 2))[0] for n in extents]
        expected = np.concatenate(parts, axis)
        joined = bl.concat(parts, axis=axis)
        assert (joined.shape, joined.tobytes(), joined.flags.c_contiguous) == (expected.shape, expected.tobytes(), True)
        (ours, our_bytes), (theirs, their_bytes) = twin_destinations(rng, expected.shape, dtype)
        bl.concat(parts, axis=axis - len(shape), out=ours)
        theirs[...] = expected
        assert our_bytes.tobytes() == their_bytes.tobytes()
    assert not plans.called


@pytest.mark.parametrize("seed", range(4))
def test_copy_of_random_views_agrees_with_numpy(seed, plans):
    rng = np.random.default_rng(seed)
    for _ in range(80):
        shape = random_shape(rng)
        types = [CONVERTIBLE[i] for i in rng.integers(4, size=2)] if rng.random() < 0.3 else [rng.choice(TYPES)] * 2
        source, _ = random_view(rng, shape, types[0], (-1, 0, 2))
        new_shape = [shape, shape, shape[::-1], (source.size,)][rng.integers(4)]
        (ours, our_bytes), (theirs, their_bytes) = twin_destinations(rng, new_shape, types[1])
        bl.copy(source, ours)
        with np.errstate(over="ignore"):
            theirs[...] = source.reshape(new_shape)
        assert our_bytes.tobytes() == their_bytes.tobytes()
    assert not plans.called


@pytest.mark.parametrize("dtype", ["u1", "f2", "f4"])
@pytest.mark.parametrize(
    "shape",
    [(9001, 11), (33, 7), (70, 813, 4, 2), (2, 13, 2464), (3, 11, 17, 42), (5, 14, 3001), (302, 2, 3), (4, 999)],
    ids=str,
)
def test_transposes_of_short_axes_agree_with_numpy(shape, dtype):
    rng = np.random.default_rng(0)
    for order in itertools.permutations(range(len(shape))):
        stored = rng.integers(256, size=np.take(shape, order)).astype(dtype)
        source = stored.transpose(np.argsort(order))[..., :: rng.choice([1, 1, -1])]
        for axis in range(len(shape)):
            around = np.full([size + 2 * (index == axis) for index, size in enumerate(shape)], 7, dtype)
            expected, inside = around.copy(), (*[slice(None)] * axis, slice(1, -1))
            bl.copy(source, around[inside])
            expected[inside] = source
            assert np.array_equal(around, expected)


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_tensors_need_no_plan_either(plans, where):
    whole = torch.randn(50, 40, device=where).bfloat16()
    for start in range(1, 9):
        parts = [whole[start:, :7], whole.T[start : start + 7].T[start:], whole[start:, 3:4]]
        assert torch.equal(bl.concat(parts, axis=1), torch.cat(parts, 1))
        assert torch.equal(bl.concat(parts[:1] * 30), torch.cat(parts[:1] * 30))
        assert torch.equal(bl.copy(parts[0].T, torch.empty(7, 50 - start, device=where)), parts[0].T.float())
    assert not plans.called


def test_short_rows_that_recur_are_planned_once(plans):
    state, tokens = np.random.default_rng(0).standard_normal((2, 30_011, 3), np.float32)
    for turn in range(40):
        parts = [state + turn, tokens[:, :1]]
        assert np.array_equal(bl.concat(parts, axis=1), np.concatenate(parts, 1))
    assert plans.call_count == 1


def test_a_gpu_takes_the_same_moves():
    """Eager calls reach only real GPUs, so this hands the simulation what they would."""
    rng, gpu = np.random.default_rng(0), open_device("gpu-sim")
    for turn in range(60):
        shape, joins = tuple(rng.integers(1, 40, rng.integers(1, 4)).tolist()), turn % 3 > 0
        types = [rng.choice(TYPES)] * 2 if joins else ["f4", "f2"]
        parts = [random_view(rng, shape, types[0], (-1, 0, 2))[0] for _ in range(rng.choice([1, 2, 15]) ** joins)]
        expected = np.concatenate(parts, -1)
        (ours, our_bytes), (theirs, their_bytes) = twin_destinations(rng, expected.shape, types[1])
        work = Copy.of(parts, {})
        assert not joins or work.join(-1) == expected.shape
        work.aim(ours)
        todo = launches(work, len(parts))
        assert (todo is not None) == (joins or (ours.flags.aligned and parts[0].flags.aligned))
        for launch in todo or ():
            gpu.launch_once(*launch, None)
        theirs[...] = expected
        assert todo is None or our_bytes.tobytes() == their_bytes.tobytes()
