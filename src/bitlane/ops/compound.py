"""Nodes that hold two others, for which one launch does. The fusion pass makes them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from bitlane.ops.add_low_rank import AddLowRank
from bitlane.ops.conv_update import ConvUpdate
from bitlane.ops.mul_mat import MulMat, MulMatIndexed
from bitlane.ops.node import Host, Node, Operand


class Compound(Node):
    """Its fields are its parts, in the order in which they run."""

    WRITES, UPDATES = ("written",), ("updated",)

    @property
    def parts(self) -> list[Any]:
        return list(vars(self).values())

    def define(self, host: Host) -> None:
        for part in self.parts:
            part.define(host)

    def operands(self) -> Iterator[tuple[str, Operand]]:
        written = set()
        for part in self.parts:
            for field, operand in part.operands():
                if field in part.WRITES:
                    written.add(operand.buffer)
                    yield "written", operand
                elif operand.buffer not in written:
                    yield "updated" if field in part.UPDATES else field, operand

    def substituted(self, substitute: Callable[[Any], Operand]) -> Self:
        return type(self)(*(part.substituted(substitute) for part in self.parts))

    def bytes_moved(self) -> int:
        return sum(part.bytes_moved() for part in self.parts)

    def __str__(self) -> str:
        return "; ".join(map(str, self.parts))


@dataclass(eq=False)
class ConvChain(Compound):
    """The op that makes one token's inputs to a convolution, and its conv_update."""

    NAME = "conv_chain"

    source: MulMat | AddLowRank  # it still writes all its results
    conv: ConvUpdate  # with no gates


@dataclass(eq=False)
class RoutedAndShared(Compound):
    """Products of a few tokens' chosen experts, and of the expert that all tokens share."""

    NAME = "routed_and_shared"

    routed: MulMatIndexed
    shared: MulMat
