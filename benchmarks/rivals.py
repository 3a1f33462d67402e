"""Ways to run one op. Each is given a node whose operands lie in host memory, and makes its own copies of them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

import bitlane
from bitlane import ops
from bitlane.backends import Device
from bitlane.graph.select import require_kernels
from bitlane.harness.check import link
from bitlane.harness.timing import Rotation, Timed
from bitlane.quants import Packed
from bitlane.tensor import F32, U8, Role, Tensor


class Entry(NamedTuple):
    timed: Timed
    result: Callable[[], np.ndarray]  # of the last call that was timed


def host_bytes(operand: ops.Operand) -> np.ndarray:
    """The whole of an operand's buffer."""
    return Tensor.dense(operand.buffer, (operand.buffer.nbytes,), U8).at_host_address(operand.buffer.address)


class Rival(ABC):
    name: str

    def __init__(self, device: Device) -> None:
        self.device = device
        self._host_weight: ops.Operand | None = None
        self._weights: list[Any] = []
        self._weights_cleanup = ExitStack()

    @abstractmethod
    def enter(self, node: ops.Node, rotation: Rotation, cleanup: ExitStack) -> Entry | None:
        """None if it does not have the op."""

    @abstractmethod
    def load_weight(self, weight: ops.Operand, cleanup: ExitStack) -> Any: ...

    def weight(self, weight: ops.Operand, copy: int) -> Any:
        """Loading is slow, so the copies are kept for as long as the same weight is asked for."""
        if weight is not self._host_weight:
            self._weights_cleanup.close()
            self._host_weight, self._weights = weight, []
        while len(self._weights) <= copy:
            self._weights.append(self.load_weight(weight, self._weights_cleanup))
        return self._weights[copy]


class Bitlane(Rival):
    """As a model runs it: one replayed program."""

    name = "Bitlane"

    def __init__(self, device: Device, disabled: Collection[str] = ()) -> None:
        super().__init__(device)
        require_kernels(disabled, [device])
        self._disabled = disabled

    def enter(self, node: ops.Node, rotation: Rotation, cleanup: ExitStack) -> Entry:
        def upload(copy: int, operand: ops.Operand) -> ops.Operand:
            if operand.buffer.role is Role.WEIGHT:
                return self.weight(operand, copy)
            return replace(operand, buffer=self.device.upload(host_bytes(operand), Role.PORT).buffer)

        nodes = [node.substituted(partial(upload, copy)) for copy in range(rotation.copies)]
        program = link(nodes * rotation.passes, self.device, self._disabled)
        kernels = tuple(dict.fromkeys(placed.kernel.name for placed in program.plan.placed))
        timed = Timed(program.run, rotation.calls, node.bytes_moved(), kernels)
        return Entry(timed, lambda: self.device.download(nodes[-1].writes()[0]))

    def load_weight(self, weight: ops.Operand, cleanup: ExitStack) -> ops.Operand:
        kind = weight.format if isinstance(weight, Packed) else weight.dtype
        return self.device.load_weight(kind, host_bytes(weight).reshape(weight.shape[0], -1))


class NumPy(Rival):
    """Python calls, with `out=`. Float weights are multiplied as float32."""

    name = "NumPy"
    concat, copy, matmul = staticmethod(np.concatenate), staticmethod(np.copyto), staticmethod(np.matmul)

    def enter(self, node: ops.Node, rotation: Rotation, cleanup: ExitStack) -> Entry | None:
        if isinstance(node, ops.MulMat) and (isinstance(node.weights[0], Packed) or not self.matmul):
            return None
        outs = [self.array(node.writes()[0]) for _ in range(rotation.copies)]
        calls = [self.bind(node, copy, out) for copy, out in enumerate(outs)] * rotation.passes
        cleanup.callback(calls.clear)  # a recorded graph does not keep its operands alive

        def run() -> None:
            for call in calls:
                call()

        return Entry(Timed(self.replayable(run), rotation.calls), lambda: self.to_numpy(outs[-1]))

    def bind(self, node: ops.Node, copy: int, out: Any) -> Callable[[], object]:
        if isinstance(node, ops.Concat):
            return partial(self.concat, [self.array(part) for part in node.parts], axis=node.axis, out=out)
        if isinstance(node, ops.Copy):
            return partial(self.copy, out.reshape(node.source.shape), self.array(node.source))
        return partial(self.matmul, self.array(node.x), self.weight(node.weights[0], copy).T, out=out)

    def array(self, tensor: Tensor) -> Any:
        return np.ndarray(tensor.shape, tensor.dtype, host_bytes(tensor).copy(), tensor.offset, tensor.strides)

    def load_weight(self, weight: ops.Operand, cleanup: ExitStack) -> Any:
        return self.array(weight).astype(F32, copy=False)

    def replayable(self, run: Callable[[], None]) -> Callable[[], None]:
        return run

    def to_numpy(self, array: Any) -> np.ndarray:
        return array


class Eager(NumPy):
    """Bitlane's Python calls on NumPy arrays, with their overhead."""

    name = "Bitlane call"
    concat, copy, matmul = staticmethod(bitlane.concat), staticmethod(lambda out, x: bitlane.copy(x, out)), None


class PyTorch(NumPy):
    """On a GPU the calls are replayed as a graph, so that Python's time is left out."""

    name = "PyTorch"

    def __init__(self, device: Device) -> None:
        import torch

        super().__init__(device)
        self._torch, self._device = torch, torch.device(f"cuda:{device.index}" if device.is_gpu else "cpu")
        self.concat, self.copy, self.matmul = torch.cat, torch.Tensor.copy_, torch.matmul
        if not device.is_gpu:
            torch.set_num_threads(device.threads)

    def array(self, tensor: Tensor) -> Any:
        whole = self._torch.from_numpy(host_bytes(tensor).copy()).to(self._device)
        steps = [tensor.step(axis) for axis in range(tensor.ndim)]
        typed = whole.view(getattr(self._torch, tensor.dtype.name))
        return typed.as_strided(tensor.shape, steps, tensor.offset // tensor.itemsize)

    def load_weight(self, weight: ops.Operand, cleanup: ExitStack) -> Any:
        return self.array(weight).float()

    def replayable(self, run: Callable[[], None]) -> Callable[[], None]:
        if not self.device.is_gpu:
            return run
        cuda, graph = self._torch.cuda, self._torch.cuda.CUDAGraph()
        run()
        with cuda.graph(graph):
            run()

        def replay() -> None:
            graph.replay()
            cuda.current_stream().synchronize()

        return replay

    def to_numpy(self, array: Any) -> np.ndarray:
        return array.cpu().numpy()
