"""A GPU's way to the host's memory: memory that both can reach, and a second lane of work for copies."""

import ctypes
from enum import Enum, auto
from typing import Any

from bitlane.backends.device import Device
from bitlane.tensor import Buffer, Role


class Lane(Enum):
    """Work in one lane runs in order. Only events order the two."""

    KERNELS = auto()
    COPIES = auto()


class Bus:
    """The methods here suit a simulated GPU, whose work is done when it has been started."""

    def allocate(self, host: Device, nbytes: int) -> Buffer:
        """Host memory that every GPU's kernels reach at the same address."""
        return host.allocate(nbytes, Role.PORT)

    def pin(self, host: Device, weight: Buffer) -> Buffer:
        """The same bytes, where copies take them at full speed. A large buffer stays where it is."""
        return weight

    def reach(self, pinned: Buffer) -> int | None:
        """The address at which kernels read it, if it is pinned."""
        return pinned.address

    def copy(self, address: int, source: Buffer) -> None:
        """Start a copy from the host, in the lane for those."""
        ctypes.memmove(address, source.address, source.nbytes)

    def event(self) -> Any:
        return None

    def record(self, event: Any, lane: Lane) -> None:
        """The event now stands for the work that was started in this lane."""

    def hold(self, lane: Lane, event: Any) -> None:
        """Later work in this lane waits for what the event stands for now."""

    def wait(self, event: Any) -> None:
        """So does the caller."""
