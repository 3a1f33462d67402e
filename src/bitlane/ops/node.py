"""The node: one op applied to operands. Calling an op under `trace` records a node and computes nothing."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Protocol, Self, TypeAlias

from bitlane.ops.batch import Batch
from bitlane.ops.family import Family
from bitlane.quants import Packed
from bitlane.tensor import Array, Tensor

Operand: TypeAlias = Tensor | Packed


class Host(Protocol):
    """Gives a definition its operands as NumPy arrays."""

    def __call__(self, tensor: Tensor) -> Array: ...

    def floats(self, operand: Operand, index: Any = ...) -> Array:
        """`operand[index]` as float32; the index must leave the last axis whole."""


@dataclass(eq=False)
class Node:  # no ABC, whose isinstance is slow
    """An op's fields are its operands (a Tensor, a Packed, a tuple of them, a Batch, or None) and its constants."""

    NAME: ClassVar[str]
    WRITES: ClassVar[tuple[str, ...]] = ("out",)  # fields that the op overwrites
    UPDATES: ClassVar[tuple[str, ...]] = ()  # fields that it reads and writes in place

    @abstractmethod
    def define(self, host: Host) -> None:
        """What the op means, in plain NumPy."""

    def operands(self) -> Iterator[tuple[str, Operand]]:
        for field, value in vars(self).items():
            if isinstance(value, (Tensor, Packed)):
                yield field, value
            elif isinstance(value, tuple):
                for item in value:
                    yield field, item
            elif isinstance(value, Batch):
                yield field, value.words

    def reads(self) -> list[Operand]:
        return [operand for field, operand in self.operands() if field not in self.WRITES]

    def writes(self) -> list[Tensor]:
        written = self.WRITES + self.UPDATES
        return [operand for field, operand in self.operands() if field in written and isinstance(operand, Tensor)]

    def substituted(self, substitute: Callable[[Any], Operand]) -> Self:
        """A copy with each operand replaced by what `substitute` makes of it."""

        def visit(value: Any) -> Any:
            if isinstance(value, tuple):
                return tuple(map(visit, value))
            if isinstance(value, Batch):
                return replace(value, words=visit(value.words))
            return substitute(value) if isinstance(value, (Tensor, Packed)) else value

        return type(self)(**{field: visit(value) for field, value in vars(self).items()})

    def bytes_moved(self) -> int:
        """The least memory traffic that the op needs."""
        return sum(operand.nbytes for operand in (*self.reads(), *self.writes()))

    def __str__(self) -> str:
        def label(operand: Operand) -> str:
            return f"{operand.buffer.name} {operand}".lstrip()

        return f"{self.NAME}({', '.join(map(label, self.reads()))}) -> {', '.join(map(label, self.writes()))}"


@dataclass(eq=False, kw_only=True)
class Recurrence(Node):
    """An op that takes each span from one state to the next."""

    UPDATES = ("states",)

    states: Tensor  # (slots, ...)
    batch: Batch

    def bytes_moved(self) -> int:
        """Of the states, one for each reply, or for one prompt."""
        sequences = self.batch.spans if self.batch.family is Family.DECODE else 1
        return super().bytes_moved() - 2 * self.states[sequences:].nbytes


_recording: ContextVar[list[Node]] = ContextVar("recording")


@contextmanager
def trace() -> Iterator[list[Node]]:
    nodes: list[Node] = []
    token = _recording.set(nodes)
    try:
        yield nodes
    finally:
        _recording.reset(token)


def emit(node: Node) -> None:
    _recording.get().append(node)
