"""The one cuBLAS call that large batches need."""

import ctypes
import threading
from ctypes import byref, c_float, c_size_t, c_void_p

from cuda.pathfinder import load_nvidia_dynamic_lib

from bitlane.backends.gpu.device import Gemm
from bitlane.errors import BitlaneError
from bitlane.tensor import BF16, F16, F32, Buffer, Tensor

# From cublas_api.h and library_types.h.
AS_IS, TRANSPOSED = 0, 1
COMPUTE_32F, DEFAULT_ALGORITHM, NO_REDUCED_PRECISION_REDUCTION = 68, -1, 16
DATA_TYPES = {F32: 0, F16: 2, BF16: 14}
WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper


class Cublas:
    """A handle. One with a workspace stays on its first stream; without one, cuBLAS finds its own for each."""

    def __init__(self, stream: int, workspace: Buffer | None) -> None:
        self._library = ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)
        self._handle, self._workspace, self._lock = c_void_p(), workspace, threading.Lock()
        self._stream = stream
        self._call("Create_v2", byref(self._handle))
        self._call("SetStream_v2", self._handle, c_void_p(stream))
        self._call("SetMathMode", self._handle, NO_REDUCED_PRECISION_REDUCTION)
        if workspace:
            self._call("SetWorkspace_v2", self._handle, c_void_p(workspace.address), c_size_t(workspace.nbytes))

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, f"cublas{function}")(*arguments):
            raise BitlaneError(f"cublas{function} failed with status {status}; check that the GPU has free memory")

    def run(self, step: Gemm, stream: int, out: int, weight: int, x: int) -> None:
        """BLAS matrices are column-major, so it is asked for out.T = weight @ x.T."""

        def matrix(address: int, tensor: Tensor) -> tuple[c_void_p, int, int]:
            return c_void_p(address), DATA_TYPES[tensor.dtype], max(tensor.step(0), tensor.shape[1])

        (rows, k), tokens = step.weight.shape, step.x.shape[0]
        with self._lock:
            if stream != self._stream:
                self._call("SetStream_v2", self._handle, c_void_p(stream))
                self._stream = stream
            self._call(
                "GemmEx",
                *(self._handle, TRANSPOSED, AS_IS, rows, tokens, k),
                *(byref(c_float(1)), *matrix(weight, step.weight), *matrix(x, step.x)),
                *(byref(c_float(step.accumulate)), *matrix(out, step.out)),
                *(COMPUTE_32F, DEFAULT_ALGORITHM),
            )
