"""The check of arguments against parameters, which every launch of the suite on the CPU and gpu-sim goes through."""

import ctypes
import re
import subprocess
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

from bitlane.backends import native, open_device
from bitlane.backends.gpu.device import Launch
from bitlane.backends.gpu.relayout import relayout
from bitlane.backends.hexagon.copies import Entry
from bitlane.backends.signatures import check_arguments, signature_of
from bitlane.backends.steps import Location
from bitlane.harness.case import Inputs
from bitlane.harness.cases import TESTS, copies
from bitlane.harness.check import link
from bitlane.quants import weight_type
from bitlane.tensor import I32, U8, Tensor

X = Tensor.empty((2**18,), I32)
KERNELS = """
#include "common/entry.h"
using namespace bitlane;

struct Rows { const f16* data; alignas(8) int stride; };
struct Table { Rows rows[2]; i8 picks[16]; };
struct Crowded { float* data; int width; float eps; };
struct Padded { i64 size; alignas(16) i64 stride; };

void norm(Task, Rows x, int width, float eps);
void tables(Task, List<Table> tables, bool streams);
void crowded(Task, Crowded);
void padded(Task, Padded);

// On the DSP a pointer and a word have 32 bits. Here they have 64, so the integers are spaced to match.
#include <stdint.h>
typedef int __attribute__((aligned(8))) Spaced;
#define int32_t Spaced
#define uint32_t Spaced
#include "hexagon/copies.h"
void dma_copy(BlMove);
void general_copy(BlMove, u32 word_bytes);
void convert(BlMove, BlType to, BlType from);
void short_rows(BlShortRows);
"""
TABLE = ((X, 1), (None, 0), (2**64 - 1, 0))


def nowhere(buffer):
    return Location(0)


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    path = tmp_path_factory.mktemp("signatures") / "kernels.so"
    unit = KERNELS + "".join(f"BL_SIGNATURE({name}, {name})\n" for name in re.findall(r"void (\w+)", KERNELS))
    command = ["c++", "-std=c++20", "-O1", "-shared", "-fPIC", f"-I{native.KERNEL_SOURCES}", "-xc++", "-", "-o", path]
    subprocess.run(command, input=unit, text=True, check=True)
    return ctypes.CDLL(path)


@pytest.mark.parametrize(
    ("kernel", "arguments"),
    [
        ("norm", ((X, -8), np.int64(8), 1e-5)),
        ("norm", (None, 0, (8, 1e-5))),
        ("tables", ((0,), True)),
        ("tables", ((2, TABLE, TABLE), False)),
    ],
)
def test_right_arguments_pass(library, kernel, arguments):
    check_arguments(kernel, signature_of(library, kernel), arguments)


@pytest.mark.parametrize(
    ("kernel", "arguments", "complaint"),
    [
        ("norm", ((8, X), 8, 1e-5), "arguments[0][0] is 8, which does not fit the pointer in word 0 of parameter 0"),
        ("norm", ((X, 8), 1e-5, 8), "arguments[1] is 1e-05, which does not fit the int32"),
        ("norm", ((X, 8), 8, 1), "arguments[2] is 1, which does not fit the float"),
        ("norm", ((X, None), 8, 1e-5), "arguments[0][1] is None, which does not fit the int32"),
        ("norm", ((X, 2**32), 8, 1e-5), "arguments[0][1] is 4294967296, which does not fit the int32"),
        ("norm", ((X, 8), 8), "no argument is left for the float in word 0 of parameter 2"),
        ("norm", ((X, 8), 8, 1e-5, 0), "no parameter is left for arguments[3]"),
        ("tables", ((2, TABLE), False), "arguments[1] is False, which does not fit the pointer"),
        ("tables", ((1, TABLE, TABLE), False), "arguments[0][2][0][0] is "),
        ("crowded", ((X, 8, 1e-5),), "word 1 of parameter 0 does not hold exactly one field"),
        ("padded", ((8, 8),), "word 1 of parameter 0 does not hold exactly one field"),
    ],
)
def test_a_mismatch_names_the_kernel_and_the_argument(library, kernel, arguments, complaint):
    with pytest.raises(TypeError, match=re.escape(f"{kernel}: {complaint}")):
        check_arguments(kernel, signature_of(library, kernel), arguments)


@pytest.mark.parametrize("name", ["cpu", "gpu-sim"])
def test_devices_check_what_they_link(name):
    device = open_device(name)
    (step, *_), _ = device.stream_read(X)
    with pytest.raises(TypeError, match=r"stream_read.*: no argument is left"):
        device.execute([replace(step, arguments=step.arguments[:-1])])


def test_a_gpu_takes_each_parameter_as_one_argument():
    gpu = open_device("gpu-sim")
    (step, *_), _ = gpu.stream_read(X)
    with pytest.raises(TypeError, match=re.escape("arguments[0][1] falls in word 0 of parameter 1")):
        gpu.execute([replace(step, arguments=(step.arguments,))])


def steps_of(cases, device):
    """They are neither compiled nor run."""
    with mock.patch.multiple(type(device), link=mock.DEFAULT, compile=mock.DEFAULT) as mocks:
        for case in cases:
            link(Inputs(device, []).build(case), device)
    return [step for call in mocks["link"].call_args_list for step in call.args[0]]


def checked_steps(device):
    """Those that test_cases.py links, and those of the kernels that no case reaches, which are linked here."""
    with mock.patch.object(device, "link", wraps=device.link) as linked:
        device.link(device.stream_read(X)[0], nowhere)
        device.unpack(device.pack(weight_type("Q4_0"), np.zeros((1, 18), np.uint8)))
        link(Inputs(device, []).build(copies.copy((3100, 1031), copies.gapped, dtype=U8)), device)
    return steps_of(TESTS, device) + [step for call in linked.call_args_list for step in call.args[0]]


def test_every_cpu_entry_is_checked():
    cpu = open_device("cpu")
    library = native.library(f"cpu_{cpu.isa}")
    exported = set(re.findall(r"\0bl_signature_(\w+)", Path(library._name).read_text("latin-1")))
    if "mul_mat_amx" in exported:  # few processors have it, and it shares a plan
        assert signature_of(library, "mul_mat_amx") == signature_of(library, "mul_mat_gemm")
    unplanned = {"mul_mat_amx", "unplanned_copy"}  # the executor makes the latter's arguments, from its own structs
    assert {step.entry for step in checked_steps(cpu)} | unplanned == exported | unplanned


def test_every_gpu_source_is_checked():
    gpu, cpu = open_device("gpu-sim"), open_device("cpu")
    weight = gpu.pack(weight_type("Q4_0"), np.zeros((1, 18), np.uint8))
    gpu.link(streamed := relayout(gpu, cpu, weight, X), nowhere)
    folder, steps = native.KERNEL_SOURCES / "gpu", checked_steps(gpu) + streamed
    assert {folder / step.kernel.source for step in steps if isinstance(step, Launch)} == set(folder.rglob("*.cu"))


def test_hexagon_plans_fill_their_structs(library, hexagon):
    commands = [step.arguments for step in steps_of(copies.TESTS, hexagon)]
    assert {entry for entry, *_ in commands} == set(Entry)
    for entry, *arguments in commands:
        parameters = signature_of(library, entry.name.lower())
        assert {kind for parameter in parameters for kind in parameter.kinds} == {"pointer", "int32"}
        check_arguments(entry.name, parameters, arguments)
