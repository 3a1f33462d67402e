"""ggml's kernels, through its C interface, set up as llama.cpp sets them up. The library is built elsewhere."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from ctypes import c_bool, c_int64, c_size_t, c_void_p
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
from rivals import Entry, Rival, host_bytes

from bitlane import ops
from bitlane.backends import Device
from bitlane.harness.timing import Rotation, Timed
from bitlane.quants import STORED_TYPES, Packed
from bitlane.tensor import Tensor
from bitlane.tensor.dtypes import NATIVE_NAMES

AXES = 4
CONTEXT_BYTES, GRAPH_NODES = 16 << 20, 8192
RUNS_BEFORE_CUDA_GRAPH = 3  # ggml records a graph only once it has seen it twice, unchanged
WEIGHTS_USAGE, ERROR_LEVEL = 1, 4


class InitParameters(ctypes.Structure):
    _fields_ = [("size", c_size_t), ("buffer", c_void_p), ("no_alloc", c_bool)]


@ctypes.CFUNCTYPE(None, ctypes.c_int, ctypes.c_char_p, c_void_p)
def log_errors(level: int, text: bytes, _: object) -> None:
    if level == ERROR_LEVEL:
        sys.stderr.write(text.decode())


class Library:
    """`library.name(...)` calls ggml_name. The result is a pointer unless `returns` says otherwise."""

    def __init__(self, folder: Path) -> None:
        self._library = ctypes.CDLL(str(folder / "libggml.so"))

    def __getattr__(self, name: str) -> Callable[..., Any]:
        function = getattr(self._library, f"ggml_{name}")

        def call(*arguments: object, returns: type = c_void_p) -> Any:
            function.restype = returns
            result = function(*arguments)
            return c_void_p(result) if returns is c_void_p else result

        return call


def _type(operand: ops.Operand) -> int:
    name = operand.format.name if isinstance(operand, Packed) else NATIVE_NAMES[operand.dtype].upper()
    return STORED_TYPES[name].number


def _extents(shape: tuple[int, ...]) -> list[c_int64]:
    return [c_int64(size) for size in (*reversed(shape), 1, 1, 1)[:AXES]]


class Ggml(Rival):
    name = "ggml"

    def __init__(self, device: Device, folder: Path) -> None:
        super().__init__(device)
        self._ggml = ggml = Library(folder)
        ggml.log_set(log_errors, None)
        self._backend = ggml.backend_init_by_name(f"CUDA{device.index}".encode() if device.is_gpu else b"CPU", None)
        if not self._backend:
            raise SystemExit(f"the ggml in {folder} has no backend for {device}")
        if not device.is_gpu:
            ggml.backend_cpu_set_n_threads(self._backend, device.threads)

    def enter(self, node: ops.Node, rotation: Rotation, cleanup: ExitStack) -> Entry | None:
        if isinstance(node, ops.MulMat) and not self.weight(node.weights[0], 0):
            return None
        ggml, context = self._ggml, self._context(cleanup)
        graph = ggml.new_graph_custom(context, c_size_t(GRAPH_NODES), c_bool(False))
        uploads: list[tuple[c_void_p, Tensor]] = []

        def view(tensor: Tensor) -> c_void_p:
            whole = ggml.new_tensor_1d(context, _type(tensor), c_int64(tensor.buffer.nbytes // tensor.itemsize))
            uploads.append((whole, tensor))
            return whole if tensor.ndim == 1 and tensor.is_dense else self._view(context, whole, tensor)

        operands = [self._operands(node, copy, view) for copy in range(rotation.copies)]
        results = [self._apply(context, node, *each) for each in operands]
        if not ggml.backend_supports_op(self._backend, results[0], returns=c_bool):
            return None
        buffer = ggml.backend_alloc_ctx_tensors(context, self._backend)
        cleanup.callback(ggml.backend_buffer_free, buffer)
        for whole, tensor in uploads:
            self._upload(whole, tensor)
        # A graph holds a node once, so later passes are new nodes that write where the first did.
        for each, first in list(zip(operands, results, strict=True)) * (rotation.passes - 1):
            results.append(self._apply(context, node, *each))
            if isinstance(node, ops.Copy):
                ggml.backend_view_init(results[-1])
            else:
                ggml.backend_tensor_alloc(buffer, results[-1], ggml.get_data(first))
        for result in results:
            ggml.build_forward_expand(graph, result)

        def run() -> None:
            if ggml.backend_graph_compute(self._backend, graph, returns=ctypes.c_int):
                raise SystemExit(f"ggml failed to compute {node}")

        def download() -> np.ndarray:
            (out,) = node.writes()
            array = np.empty(out.shape, out.dtype)
            ggml.backend_tensor_get(results[-1], c_void_p(array.ctypes.data), c_size_t(0), c_size_t(array.nbytes))
            return array

        for _ in range(RUNS_BEFORE_CUDA_GRAPH * self.device.is_gpu):
            run()
        return Entry(Timed(run, rotation.calls), download)

    def _context(self, cleanup: ExitStack, size: int = CONTEXT_BYTES) -> c_void_p:
        context = self._ggml.init(InitParameters(size, None, True))
        cleanup.callback(self._ggml.free, context)
        return context

    def _upload(self, to: c_void_p, operand: ops.Operand) -> None:
        raw = host_bytes(operand)
        self._ggml.backend_tensor_set(to, c_void_p(raw.ctypes.data), c_size_t(0), c_size_t(raw.nbytes))

    def _view(self, context: c_void_p, whole: c_void_p, tensor: Tensor) -> c_void_p:
        """A view's innermost axis is always dense, so any other layout is a permuted view."""
        order = sorted(range(tensor.ndim), key=lambda axis: -tensor.strides[axis])
        stored = tensor.transpose(*order)
        beyond = [stored.shape[0] * stored.strides[0]] * AXES
        strides = map(c_size_t, [*reversed(stored.strides), *beyond][1:AXES])
        view = self._ggml.view_4d(context, whole, *_extents(stored.shape), *strides, c_size_t(stored.offset))
        places = [*(tensor.ndim - 1 - axis for axis in reversed(order)), *range(tensor.ndim, AXES)]
        return view if places == sorted(places) else self._ggml.permute(context, view, *places)

    def _operands(self, node: ops.Node, copy: int, view: Callable[[Tensor], c_void_p]) -> list[c_void_p]:
        if isinstance(node, ops.MulMat):
            return [self.weight(node.weights[0], copy), view(node.x)]
        return [view(operand) for operand in (*node.reads(), *node.writes() * isinstance(node, ops.Copy))]

    def _apply(self, context: c_void_p, node: ops.Node, *operands: c_void_p) -> c_void_p:
        if isinstance(node, ops.Concat):
            return self._ggml.concat(context, *operands, node.out.ndim - 1 - node.axis)
        return (self._ggml.cpy if isinstance(node, ops.Copy) else self._ggml.mul_mat)(context, *operands)

    def load_weight(self, weight: ops.Operand, cleanup: ExitStack) -> c_void_p | None:
        """Into the first kind of buffer that can multiply it, if any; on a CPU the special kinds repack."""
        ggml = self._ggml
        for kind in self._buffer_kinds():
            with ExitStack() as attempt:
                context = self._context(attempt, 4096)
                tensor = ggml.new_tensor_4d(context, _type(weight), *_extents(weight.shape))
                buffer = ggml.backend_alloc_ctx_tensors_from_buft(context, kind)
                attempt.callback(ggml.backend_buffer_free, buffer)
                ggml.backend_buffer_set_usage(buffer, WEIGHTS_USAGE)
                x = ggml.new_tensor_4d(context, STORED_TYPES["F32"].number, *_extents((512, weight.shape[-1])))
                if ggml.backend_supports_op(self._backend, ggml.mul_mat(context, tensor, x), returns=c_bool):
                    self._upload(tensor, weight)
                    cleanup.push(attempt.pop_all())
                    return tensor
        return None

    def _buffer_kinds(self) -> Iterator[c_void_p]:
        ggml = self._ggml
        device = ggml.backend_get_device(self._backend)
        name = b"ggml_backend_dev_get_extra_bufts"
        if address := ggml.backend_reg_get_proc_address(ggml.backend_dev_backend_reg(device), name).value:
            extras = ctypes.CFUNCTYPE(ctypes.POINTER(c_void_p), c_void_p)(address)(device)
            yield from map(c_void_p, takewhile(bool, extras))
        yield ggml.backend_get_default_buffer_type(self._backend)
