"""What the `cuda` device does when a part of NVIDIA's software is missing or late."""

import subprocess
import sys

import numpy as np
import pytest

from bitlane.backends.reference import Reference

WITHOUT_LIBRARIES = """
import cuda.pathfinder

def missing(name):
    raise cuda.pathfinder.DynamicLibNotFoundError(f"Failure finding lib{name}.so\\nin many folders")

cuda.pathfinder.load_nvidia_dynamic_lib = missing

from bitlane import BitlaneError
from bitlane.backends.gpu.cuda import Cuda
from bitlane.backends.gpu.nvrtc import Nvrtc

for use in (lambda: Nvrtc(90, 90), lambda: Cuda.blas_type(0, None)):
    try:
        use()
    except BitlaneError as error:
        print(error)
"""


def test_a_missing_library_is_named_with_its_remedy():
    compiler, blas = subprocess.check_output([sys.executable, "-c", WITHOUT_LIBRARIES], text=True).splitlines()
    assert "NVRTC" in compiler and "cuBLAS" in blas
    assert "cuda extra" in compiler and "cuda extra" in blas


def test_a_table_is_whole_before_a_plan_gets_it():
    class Late(Reference):
        """Its writes land only when it is waited for."""

        def write(self, *arguments):
            self.synchronize = lambda: Reference.write(self, *arguments)

    device = Late()
    assert device.download(device.constant("table", lambda: np.arange(3))).tolist() == [0, 1, 2]


FIRST_PRODUCT_BEHIND_A_BUSY_STREAM = """
import torch
import bitlane as bl
from bitlane.backends import open_device
from bitlane.harness.case import random_weights
from bitlane.harness.check import nmse

blocks, values = random_weights("IQ3_S", (64, 256))
w, x = bl.QTensor.from_blocks(blocks, "IQ3_S", device="cuda"), torch.randn(1, 256, device="cuda")
with torch.cuda.stream(torch.cuda.ExternalStream(open_device("cuda").stream)):
    torch.cuda._sleep(4_000_000_000)
print(nmse(bl.mul_mat(w, x).cpu().numpy(), x.cpu().numpy() @ values.T))
"""


@pytest.mark.gpu
def test_the_first_product_waits_for_its_codebook():
    assert float(subprocess.check_output([sys.executable, "-c", FIRST_PRODUCT_BEHIND_A_BUSY_STREAM])) < 2e-4
