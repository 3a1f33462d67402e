import ctypes
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from bitlane.backends.gpu.device import instance, launch
from bitlane.backends.native import KERNEL_SOURCES
from bitlane.tensor import U8, Role

SOURCE = """
#include "common/swar.h"
using namespace bitlane;
#define OVER_ARRAYS(f) \\
  extern "C" void each_##f(u32* out, u32* a, u32* b, int n) { while (n--) out[n] = f(a[n], b[n]); }
OVER_ARRAYS(vcmpne4)
OVER_ARRAYS(vsub4)
"""
DEFINITIONS = {"vcmpne4": lambda a, b: np.where(a != b, 0xFF, 0), "vsub4": np.subtract}


@pytest.fixture(scope="module")
def swar(tmp_path_factory):
    library = tmp_path_factory.mktemp("swar") / "swar.so"
    options = ["-std=c++20", "-O2", "-shared", "-fPIC", f"-I{KERNEL_SOURCES}", "-xc++", "-", "-o", library]
    subprocess.run([os.environ.get("CXX", "c++"), *options], input=SOURCE, text=True, check=True)
    return ctypes.CDLL(library)


def byte_pairs(lane):
    """Beside each pair stand the bytes most likely to leak a carry or a borrow into it, and random ones."""
    neighbours = [(0, 0), (0, 0xFF), (0xFF, 0), (0x80, 0x7F), (0x7F, 0x80)]
    a, b = operands = np.random.default_rng(0).integers(0, 256, (2, len(neighbours) + 1, 256, 256, 4), np.uint8)
    operands[:, :-1] = np.transpose(neighbours)[..., None, None, None]
    a[..., lane], b[..., lane] = np.indices((256, 256))
    return a, b


@pytest.mark.parametrize("name", DEFINITIONS)
@pytest.mark.parametrize("lane", range(4))
def test_every_byte_pair_in_every_lane(swar, name, lane):
    a, b = byte_pairs(lane)
    out = np.empty_like(a)
    getattr(swar, f"each_{name}")(out.ctypes, a.ctypes, b.ctypes, out.size // 4)
    np.testing.assert_array_equal(out, DEFINITIONS[name](a, b))


@pytest.mark.parametrize("lane", range(4))
def test_every_byte_pair_in_every_lane_on_a_gpu(gpu, lane):
    a, b = (operand.reshape(-1, 4) for operand in byte_pairs(lane))
    kernel = instance(os.path.relpath(Path(__file__).with_name("swar.cu"), KERNEL_SOURCES / "gpu"), "swar")
    results = gpu.zeros((len(a), 4, 4), U8, Role.PORT)
    gpu.execute([launch(kernel, len(a) // 256, 256, results, gpu.upload(a), gpu.upload(b))])
    signs = np.where(b >= 0x80, 0xFF, 0), np.where(b >= 0x80, -a, a)
    expected = np.stack([*(define(a, b) for define in DEFINITIONS.values()), *signs], 1)
    np.testing.assert_array_equal(gpu.download(results), expected)
