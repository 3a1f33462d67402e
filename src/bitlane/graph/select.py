"""Choosing a node's kernel on one device, with dense copies of the operands that it cannot read as they are."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from typing import Any

from bitlane.backends import Device, Kernel
from bitlane.backends.steps import Step
from bitlane.errors import BitlaneError
from bitlane.ops import Copy, Node
from bitlane.tensor import U8, Buffer, Tensor

DENSIFY, WIDEN = "densify", "widen"  # names that can be disabled as a kernel's can


@dataclass
class Selection:
    node: Node  # with the dense stand-ins in place
    kernel: Kernel[Any, Any] | None = None
    stand_ins: dict[Tensor, Tensor] = field(default_factory=dict)  # operand -> dense transient
    refusals: list[tuple[str, str]] = field(default_factory=list)  # (kernel, reason), for those ahead of it

    @property
    def reason(self) -> str:
        return "; ".join(f"{name}: {reason}" for name, reason in self.refusals) or "it has no kernel for the op"


def require_kernels(names: Collection[str], devices: Sequence[Device]) -> None:
    known = dict.fromkeys([DENSIFY, WIDEN, *(kernel.name for device in devices for kernel in device.kernels)])
    if unknown := [name for name in names if name not in known]:
        raise BitlaneError(f"{devices[0]} has no kernel {unknown[0]!r} to disable; give one of {', '.join(known)}")


def select(node: Node, device: Device, disabled: Collection[str]) -> Selection:
    """The first kernel that takes the node as it is, else the first that takes it densified."""
    refusals = []
    candidates = []
    for kernel in device.kernels:
        if not isinstance(node, kernel.op):
            continue
        if kernel.name in disabled:
            refusals.append((kernel.name, "disabled"))
        elif refusal := kernel.gate(node, device):
            refusals.append((kernel.name, refusal.reason))
            candidates.append(kernel)
        else:
            return Selection(node, kernel, refusals=refusals)
    if DENSIFY not in disabled and not isinstance(node, Copy):
        for kernel in candidates:
            if selection := _densified(node, kernel, device):
                selection.refusals = refusals
                return selection
    return Selection(node, refusals=refusals)


def copy_steps(device: Device, to: Buffer, source: Buffer) -> Sequence[Step]:
    node = Copy(*(Tensor.dense(buffer, (source.nbytes,), U8) for buffer in (to, source)))
    kernel = select(node, device, ()).kernel
    assert kernel
    return kernel.plan(node, device)


def _densified(node: Node, kernel: Kernel[Any, Any], device: Device) -> Selection | None:
    stand_ins: dict[Tensor, Tensor] = {}
    trial = node
    while refusal := kernel.gate(trial, device):
        if refusal.operand is None:
            return None
        original = next((old for old, new in stand_ins.items() if new == refusal.operand), refusal.operand)
        dtype = refusal.dtype or refusal.operand.dtype
        if original in stand_ins and dtype == refusal.operand.dtype:
            return None  # a dense copy was refused too
        stand_ins[original] = Tensor.empty(original.shape, dtype)
        trial = node.substituted(lambda operand: stand_ins.get(operand, operand))
    return Selection(trial, kernel, stand_ins)
