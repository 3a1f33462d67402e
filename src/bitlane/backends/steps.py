"""What plans are made of, and how their arguments reach native code."""

import struct
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Protocol, TypeAlias

from bitlane.quants import Packed
from bitlane.tensor import Buffer, Tensor

# An operand passes its address, None a null pointer, and a tuple a struct of 64-bit fields.
Argument: TypeAlias = "Tensor | Packed | int | float | tuple[Argument, ...] | None"


@dataclass(frozen=True, kw_only=True)
class Step:
    """One launch. Each backend has its own kinds."""

    arguments: tuple[Argument, ...]

    def buffers(self) -> Iterator[Buffer]:
        return (leaf.buffer for leaf in _leaves(self.arguments) if isinstance(leaf, (Tensor, Packed)))


class Location(NamedTuple):
    """Where a buffer lies: at `address`, plus the run's address number `slot` if there is one."""

    address: int
    slot: int | None = None

    def resolve(self, addresses: Sequence[int]) -> int:
        return self.address if self.slot is None else self.address + addresses[self.slot]


Locate: TypeAlias = Callable[[Buffer], Location]


class Executable(Protocol):
    def run(self, addresses: Sequence[int], stream: int | None) -> None:
        """Start the steps, on the device's own stream if none is given."""


def seconds_of(executable: Executable) -> float:
    """For one that has finished when it returns."""
    started = time.perf_counter()
    executable.run((), None)
    return time.perf_counter() - started


@dataclass
class Words:
    """Arguments as kernels/common/entry.h reads them. A GPU driver reads each parameter from its first word."""

    locate: Locate
    values: list[int] = field(default_factory=list)
    relocations: list[tuple[int, int]] = field(default_factory=list)  # (word, slot)

    def append(self, argument: Argument) -> int:
        """Returns the index of the argument's first word."""
        first = len(self.values)
        for leaf in _leaves((argument,)):
            if isinstance(leaf, (Tensor, Packed)):
                address, slot = self.locate(leaf.buffer)
                if slot is not None:
                    self.relocations.append((len(self.values), slot))
                word = address + leaf.offset
            elif isinstance(leaf, float):
                word = int.from_bytes(struct.pack("<f", leaf), "little")
            else:
                word = int(leaf or 0)
            self.values.append(word % 2**64)
        return first


def _leaves(arguments: tuple[Argument, ...]) -> list[Tensor | Packed | int | float | None]:
    leaves = []
    for argument in arguments:
        if isinstance(argument, tuple):
            leaves += _leaves(argument)
        else:
            leaves.append(argument)
    return leaves
