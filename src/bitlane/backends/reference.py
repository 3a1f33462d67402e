"""The `reference` device: every op runs its NumPy definition, and weights stay as GGUF blocks."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import numpy as np

from bitlane.backends.device import Device
from bitlane.backends.kernel import Kernel
from bitlane.backends.steps import Executable, Locate, Step
from bitlane.errors import BitlaneError
from bitlane.ops import Node, Operand
from bitlane.quants import Packed
from bitlane.tensor import U8, Array, Tensor


@dataclass(frozen=True, kw_only=True)
class Define(Step):
    node: Node


def plan_definition(node: Node, device: Device) -> list[Step]:
    return [Define(node=node, arguments=tuple(operand for _, operand in node.operands()))]


@dataclass
class _Host:
    locate: Locate
    addresses: Sequence[int]

    def __call__(self, tensor: Tensor) -> Array:
        return tensor.at_host_address(self.locate(tensor.buffer).resolve(self.addresses))

    def floats(self, operand: Operand, index: Any = ...) -> Array:
        if isinstance(operand, Packed):
            return operand.format.decode(self(Tensor.dense(operand.buffer, operand.blocks_shape, U8))[index])
        return np.asarray(self(operand)[index], np.float32)


@dataclass
class _Definitions:
    steps: Sequence[Define]
    locate: Locate

    def run(self, addresses: Sequence[int], stream: int | None) -> None:
        with np.errstate(all="ignore"):  # infinities and NaNs are values here, as in the kernels
            for step in self.steps:
                step.node.define(_Host(self.locate, addresses))


class Reference(Device):
    name = "reference"
    description = "the NumPy definitions; slow, for checking results"
    kernels = (Kernel("definition", Node, lambda node, device: None, plan_definition),)

    def link(self, steps: Sequence[Step], locate: Locate, *, replayed: bool = False) -> Executable:
        return _Definitions(cast("Sequence[Define]", steps), locate)

    def stream_read(self, source: Tensor) -> tuple[list[Step], Tensor]:
        raise BitlaneError("the reference device is not for timing; choose cpu or a GPU")
