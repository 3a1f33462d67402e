"""The one call of a vendor's BLAS that large batches need."""

import ctypes
import threading
from ctypes import byref, c_float, c_size_t, c_void_p

from bitlane.backends.gpu.device import Gemm
from bitlane.errors import BitlaneError
from bitlane.tensor import BF16, F16, F32, Buffer, Tensor

DATA_TYPES = {F32: 0, F16: 2, BF16: 14}  # from library_types.h, where the vendors agree
WORKSPACE_BYTES = 32 << 20  # what NVIDIA recommends for Hopper


class Blas:
    """A handle. One with a workspace stays on its first stream; without one, the library finds its own for each."""

    # How the vendor's header spells things.
    PREFIX: str
    HANDLE_SUFFIX = ""
    AS_IS: int
    TRANSPOSED: int
    COMPUTE_32F: int
    DEFAULT_ALGORITHM: int

    def __init__(self, library: str, stream: int, workspace: Buffer | None) -> None:
        self._library = ctypes.CDLL(library)
        self._handle, self._workspace, self._lock = c_void_p(), workspace, threading.Lock()
        self._call(f"Create{self.HANDLE_SUFFIX}", byref(self._handle))
        self._use(stream)
        if workspace:
            memory = c_void_p(workspace.address), c_size_t(workspace.nbytes)
            self._call(f"SetWorkspace{self.HANDLE_SUFFIX}", self._handle, *memory)

    def _call(self, function: str, *arguments: object) -> None:
        if status := getattr(self._library, name := self.PREFIX + function)(*arguments):
            raise BitlaneError(f"{name} failed with status {status}; check that the GPU has free memory")

    def _use(self, stream: int) -> None:
        self._call(f"SetStream{self.HANDLE_SUFFIX}", self._handle, c_void_p(stream))
        self._stream = stream

    def run(self, step: Gemm, stream: int, out: int, weight: int, x: int) -> None:
        """BLAS matrices are column-major, so it is asked for out.T = weight @ x.T."""

        def matrix(address: int, tensor: Tensor) -> tuple[c_void_p, int, int]:
            return c_void_p(address), DATA_TYPES[tensor.dtype], max(tensor.step(0), tensor.shape[1])

        (rows, k), tokens = step.weight.shape, step.x.shape[0]
        with self._lock:
            if stream != self._stream:
                self._use(stream)
            self._call(
                "GemmEx",
                *(self._handle, self.TRANSPOSED, self.AS_IS, rows, tokens, k),
                *(byref(c_float(1)), *matrix(weight, step.weight), *matrix(x, step.x)),
                *(byref(c_float(step.accumulate)), *matrix(out, step.out)),
                *(self.COMPUTE_32F, self.DEFAULT_ALGORITHM),
            )
