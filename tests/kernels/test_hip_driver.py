"""The `hip` device's Python, through AMD's real bindings, on the stand-in for ROCm beside this file."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

pytest.importorskip("hip", reason="AMD's hip-python is not installed")


def bitlane(*arguments, gpus="gfx1151,gfx1201", wave=32, **variables):
    command = [sys.executable, Path(__file__).with_name("hip_stand_in.py"), gpus, str(wave), *arguments]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def test_devices_lists_each_gpu_and_says_that_none_was_ever_run():
    listed = re.findall(r"(?m)^(hip:\d) +Stand-in, (\w+), 1 GiB .*never run on hardware", bitlane("devices").stdout)
    assert listed == [("hip:0", "gfx1151"), ("hip:1", "gfx1201")]


def test_devices_goes_on_past_a_gpu_that_cannot_be_used():
    listed = re.findall(
        r"(?m)^(hip:\d) +(not available|Stand-in)", bitlane("devices", gpus="gfx1030,gfx1201,gfx900").stdout
    )
    assert listed == [("hip:0", "not available"), ("hip:1", "Stand-in"), ("hip:2", "not available")]


@pytest.mark.parametrize(
    ("gpus", "wave", "cause"),
    [
        ("", 32, "no AMD GPU was found"),
        ("gfx1201", 32, "there is no hip:1"),
        ("gfx1201,gfx942:sramecc+:xnack-", 64, "gfx942 with waves of 64"),
        ("gfx1201,gfx1030", 32, "gfx1030 with waves of 32, and RDNA3"),
    ],
)
def test_a_refusal_is_one_line_with_its_cause(gpus, wave, cause):
    done = bitlane("test-ops", "-b", "hip:1", gpus=gpus, wave=wave)
    (line,) = done.stderr.splitlines()
    assert done.returncode and cause in line


def test_launches_and_blas_calls_on_a_second_gpu():
    done = bitlane("test-ops", "-b", "hip:1", "-o", "mul_mat", "-p", r"(IQ3_S|F16|F32) m=83 k=\d+ n=(1|70)$")
    assert done.returncode == 0 and "[blas]" in done.stdout and "[mat_vec]" in done.stdout, done.stdout


def test_profile_times_each_kernel_inside_a_graph(data):
    done = bitlane("profile", "-m", data / "llama.gguf", "--device", "hip", "--strict", "-ub", "1")
    assert done.returncode == 0 and re.search(r"sample +\| hip:0 +\| 1 +\| 1\.000", done.stdout), done


def test_streamed_weights_and_two_gpus_with_more_or_less_pinned_memory(data):
    def reply(*flags, **variables):
        options = ["-m", data / "llama.gguf", "--strict", "-ub", "1", "-c", "64", "-t", "1", "--temp", "0", "-n", "4"]
        return bitlane("run", *options, "-no-cnv", "-p", "abc", *flags, gpus="gfx1201,gfx1201", **variables)

    split = ["--device", "hip:0,hip:1", "-ngl", "2", "-ts", "1,1"]
    plain, pinned, refused = reply("--device", "cpu"), reply(*split), reply(*split, PINNABLE="0")
    assert pinned.returncode == 0 and pinned.stdout == plain.stdout != ""
    assert "would not pin all" in refused.stderr and re.search(
        r"out of memory on cpu \(pinned\).*--no-op-offload", refused.stderr
    )
    assert reply(*split, "--no-op-offload", PINNABLE="0").stdout == plain.stdout


LARGE_WRITES = """
import sys

import numpy as np
from hip_stand_in import Rocm

from bitlane.backends import open_device

(rocm := Rocm(["gfx1201"], 32)).install(sys.argv[1])
gpu, words = open_device("hip"), np.arange(17 * 2**20 + 5, dtype=np.int32)
uploaded = gpu.upload(words)
assert np.array_equal(gpu.download(uploaded), words)
gpu.write_joined(uploaded.buffer.address, [bytes(8), words[7:50_000].data.cast("B"), bytes(4)])
assert gpu.download(uploaded[:49_997]).tolist() == [0, 0, *range(7, 50_000), 0, 49_996]
assert 0 < sum(rocm.pinned.values()) < words.nbytes or sys.argv[2] == "0"
"""


@pytest.mark.parametrize("pinnable", ["0", "9000000", "1000000000"])
def test_a_large_array_arrives_whole_however_much_memory_can_be_pinned(tmp_path, pinnable):
    command = [sys.executable, "-c", LARGE_WRITES, tmp_path, pinnable]
    subprocess.run(command, cwd=Path(__file__).parent, check=True, env=os.environ | {"PINNABLE": pinnable})


UNPLANNED_COPIES = """
import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
from hip_stand_in import Rocm

import bitlane as bl
from bitlane.backends import open_device
from bitlane.eager.libraries import LIBRARIES, CuPy

(rocm := Rocm(["gfx1201"] * 2, 32)).install(sys.argv[1])  # the library calls it, so it must stay alive
gpu = open_device("hip:1")
with gpu:
    stream = int(gpu.api.StreamCreate(1))

class OnGpu:
    kept = []  # a real library frees scratch in the order of its stream

    def __init__(self, host):
        self.kept.append(host)
        self.host, self.data = host, SimpleNamespace(ptr=host.ctypes.data, device_id=1)
        self.dtype, self.itemsize, self.shape, self.strides = host.dtype, host.itemsize, host.shape, host.strides

class Library(CuPy):
    def describe(self, *layout):
        return super().describe(*layout)._replace(device="hip:1")

    def empty(self, like, shape):
        return (array := OnGpu(np.zeros(shape, like.dtype))), array.data.ptr

    def stream(self, array):
        return stream

LIBRARIES[OnGpu] = Library(None)
whole = np.arange(1, 3001, dtype=np.float32).reshape(30, 100)
parts, shifted = [whole[::-1, start : start + 5] for start in range(15)], whole.copy()
with mock.patch("bitlane.eager.call.Plan", side_effect=AssertionError):
    joined = bl.concat([*map(OnGpu, parts)], axis=1).host
    halves = bl.copy(OnGpu(whole.T), OnGpu(np.zeros((100, 30), np.float16))).host
bl.copy(OnGpu(shifted[:-1]), OnGpu(shifted[1:]))  # an overlap is left to a plan
gpu.synchronize()
assert not joined.any()
with gpu:
    gpu.api.StreamSynchronize(stream)
assert np.array_equal(joined, np.concatenate(parts, 1)) and np.array_equal(halves, whole.T.astype(np.float16))
assert np.array_equal(shifted[1:], whole[:-1])
"""


def test_unplanned_copies_run_on_the_callers_stream(tmp_path):
    subprocess.run([sys.executable, "-c", UNPLANNED_COPIES, tmp_path], cwd=Path(__file__).parent, check=True)
