"""Which kernel takes a copy, and what the shared cases are too small or too ordinary to show."""

import ctypes
import mmap
from itertools import permutations

import numpy as np
import pytest

from bitlane import ops
from bitlane.backends import open_device
from bitlane.backends.cpu.copies import arguments as cpu_arguments
from bitlane.backends.device import host_view
from bitlane.backends.gpu.copies import arguments as gpu_arguments
from bitlane.backends.gpu.copies import rows as gpu_rows
from bitlane.backends.gpu.copies import transpose as gpu_transpose
from bitlane.graph import Placer, Plan
from bitlane.harness.case import Inputs
from bitlane.harness.cases.copies import (
    BY_PATH,
    CHANNELS,
    WIDTHS,
    WORDS,
    concat,
    conv_input,
    copy,
    dense,
    gapped,
    padded,
    transposed,
    unaligned,
)
from bitlane.harness.check import check, link
from bitlane.ops.copy import CONVERTIBLE
from bitlane.tensor import F32, I32, U8, Role, Tensor
from bitlane.tensor.moves import Path

FAST_PATHS = [path for path in Path if path is not Path.GENERAL]


def kernel_that_passes(case, device, disabled=()):
    outcome = check(case, device, disabled)
    assert outcome.status == "OK", (str(case), outcome)
    (kernel,) = outcome.kernels
    return kernel


def steps_of(case, device):
    (steps,) = Plan(Inputs(device, []).build(case), Placer([device])).steps.values()
    return steps


def run_copy(device, source, out):
    link([ops.Copy(out, source)], device).run()
    device.synchronize()


@pytest.mark.parametrize("path", BY_PATH)
def test_each_layout_takes_its_path(path, device):
    ran = {str(case): kernel_that_passes(case, device) for case in BY_PATH[path]}
    assert ran == dict.fromkeys(ran, path)


@pytest.mark.parametrize("path", FAST_PATHS)
def test_the_general_path_gives_the_same_bits(path, device):
    assert {kernel_that_passes(case, device, FAST_PATHS) for case in BY_PATH[path][::4]} == {Path.GENERAL}


@pytest.mark.parametrize("channels", CHANNELS)
def test_small_work_stays_on_the_general_path(channels, device):
    assert {kernel_that_passes(conv_input(channels, tokens), device) for tokens in WIDTHS[:3]} == {Path.GENERAL}


@pytest.mark.parametrize("axis", [0, 1])
def test_a_tiny_concat_is_one_launch_or_task(axis, device):
    (step,) = steps_of(concat(axis, ((4, 4), dense), ((4, 4), transposed), ((4, 4), gapped)), device)
    assert device.is_gpu or step.tasks == 1


def test_the_state_counts_towards_the_threads_of_a_transpose():
    (step,) = steps_of(conv_input(3584, 16), open_device("cpu", 2))
    assert (step.entry, step.tasks) == ("tiled_transpose_4", 2)


def test_the_state_rides_along_with_transposed_tokens(gpu):
    assert len(steps_of(conv_input(256, 512), gpu)) == 1


def test_extents_are_not_compiled_in(gpu):
    shapes = [(channels, tokens) for channels in (64, 77, 600) for tokens in (129, 130, 516)]
    assert len({step.kernel for shape in shapes for step in steps_of(conv_input(*shape), gpu)}) == 1
    assert len({step.kernel for width in range(1, 20) for step in steps_of(copy((3, width), gapped), gpu)}) == 1


@pytest.fixture
def as_if_large(monkeypatch):
    """Small arrays take the variants that are meant for those larger than a cache."""
    monkeypatch.setattr(cpu_arguments, "LEAST_STREAMED_BYTES", 0)
    monkeypatch.setattr(gpu_arguments, "MOST_BYTES", 200_000)
    monkeypatch.setattr(gpu_rows, "LEAST_REALIGNED_WORDS", 0)
    monkeypatch.setattr(gpu_transpose, "LARGE_TILES_PER_MULTIPROCESSOR", 0)


LARGE = [
    *((Path.ROWS, copy((90, 1031), gapped, padded, dtype=dtype)) for dtype in WORDS[:3]),
    (Path.BLOCK, copy((70_001,), dense, unaligned)),
    (Path.BLOCK, concat(0, ((301, 257), dense), ((11, 257), dense))),
    *((Path.TRANSPOSE, conv_input(300, 515, dtype=dtype)) for dtype in WORDS[:3]),
    (Path.TRANSPOSE, conv_input(130, 128, 3)),
]


@pytest.mark.usefixtures("as_if_large")
@pytest.mark.parametrize(("path", "case"), LARGE, ids=str)
def test_variants_for_large_arrays(path, case, device):
    assert kernel_that_passes(case, device) == path


@pytest.mark.parametrize(("source", "to"), list(permutations(CONVERTIBLE, 2)), ids=str)
def test_conversions_at_the_edges(source, to, device):
    edges = [
        0.0,
        -0.0,
        0.5,
        1.5,
        2.5,
        257,
        2049,
        2051,
        65504,
        65520,
        2**24 + 1,
        6e-8,
        3e-8,
        1e-40,
        3.4e38,
        np.inf,
        np.nan,
    ]
    with np.errstate(all="ignore"):
        values = np.resize(np.float64([*edges, *np.negative(edges)]), 100).astype(source)
        reals = values.astype(np.float64)
        expected = np.where(abs(reals) < 2**31, reals, -(2**31)).astype(to) if to == I32 else values.astype(to)
    out = device.zeros(values.shape, to, Role.PORT)
    run_copy(device, device.upload(values, Role.PORT), out)
    actual, expected = (array.astype(np.float64) for array in (device.download(out), expected))
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("width", [3, 64])
@pytest.mark.parametrize("turn", [lambda view: view, lambda view: view.T], ids=["rows", "transposed"])
def test_offsets_beyond_32_bits(width, turn, device):
    """Few pages of the large buffer are ever touched."""
    rows, stride = 64, 70 << 20
    values = np.random.default_rng(0).standard_normal((rows, width), np.float32)
    spread = Tensor(device.allocate(rows * stride, Role.PORT), F32, (rows, width), (stride, 4))
    out = device.zeros(turn(values).shape, F32, Role.PORT)
    run_copy(device, device.upload(turn(values), Role.PORT), turn(spread))
    run_copy(device, turn(spread), out)
    last = np.empty(width, np.float32)
    device.read(spread.buffer.address + (rows - 1) * stride, last)
    np.testing.assert_array_equal(last, values[-1])
    np.testing.assert_array_equal(device.download(out), turn(values))


@pytest.mark.gpu
def test_more_than_2_to_the_31_elements():
    device, row = open_device("cuda"), np.arange(65_521).astype(np.uint8)
    out = device.zeros((33_000, row.size), U8, Role.PORT)
    run_copy(device, device.upload(row, Role.PORT)[::-1].broadcast_to(out.shape), out)
    for index in (0, 16_499, 16_500, 32_776, 32_999):
        np.testing.assert_array_equal(device.download(out[index]), row[::-1])


@pytest.mark.parametrize("step", [1, -1])
def test_vector_loads_stay_inside_the_source(step, cpu):
    """The source fills a mapping whose first and last pages fault."""
    page, pages = mmap.PAGESIZE, 8
    memory = np.frombuffer(mmap.mmap(-1, (pages + 2) * page), np.uint8)
    source = memory[page:-page].view(np.float32).reshape(-1, 4)
    source[...] = np.arange(source.size).reshape(source.shape)
    for guard in (memory[:page], memory[-page:]):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(guard.ctypes.data), ctypes.c_size_t(page), 0) == 0
    for columns in (slice(3), slice(1, 4)):
        out = np.empty((len(source), 3), np.float32)
        program = link([ops.Copy(host_view(out), host_view(source)[::step, columns])], cpu)
        program.run()
        assert program.plan.placed[0].kernel.name == Path.SHORT_ROWS
        np.testing.assert_array_equal(out, source[::step, columns])
