"""Runs of bytes that tensors are views of."""

from dataclasses import dataclass
from enum import Enum, auto

ALIGNMENT = 256  # of every buffer that Bitlane allocates


class Role(Enum):
    TRANSIENT = auto()  # lives in a program's arena
    EXTERNAL = auto()  # the caller's, with a new address at every run
    WEIGHT = auto()  # never written; draws its readers to its device
    STATE = auto()  # kept from run to run; draws its readers and writers to its device
    PORT = auto()  # a program's input or output


@dataclass(eq=False, slots=True)
class Buffer:
    nbytes: int
    role: Role = Role.TRANSIENT
    device: str = ""  # a transient has none until it is placed
    address: int = 0
    owner: object = None  # keeps the memory at `address` alive
    alignment: int = ALIGNMENT
    name: str = ""

    def back_with(self, memory: "Buffer") -> None:
        """Give memory to a buffer that tensors already refer to."""
        self.nbytes, self.role, self.device = memory.nbytes, memory.role, memory.device
        self.address, self.owner = memory.address, memory.owner
