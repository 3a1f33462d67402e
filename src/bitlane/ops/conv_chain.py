"""conv_chain: the op that makes one token's inputs to a convolution, and its conv_update. The fusion pass makes it."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Self

from bitlane.ops.add_low_rank import AddLowRank
from bitlane.ops.conv_update import ConvUpdate
from bitlane.ops.mul_mat import MulMat
from bitlane.ops.node import Host, Node, Operand


@dataclass(eq=False)
class ConvChain(Node):
    NAME = "conv_chain"
    WRITES, UPDATES = ("written",), ("updated",)

    source: MulMat | AddLowRank  # it still writes all its results
    conv: ConvUpdate  # with no gates

    def define(self, host: Host) -> None:
        self.source.define(host)
        self.conv.define(host)

    def operands(self) -> Iterator[tuple[str, Operand]]:
        for part in (self.source, self.conv):
            for field, operand in part.operands():
                if part is self.source or field != "x":
                    yield "written" if field in part.WRITES else "updated" if field in part.UPDATES else field, operand

    def substituted(self, substitute: Callable[[Any], Operand]) -> Self:
        return type(self)(self.source.substituted(substitute), self.conv.substituted(substitute))

    def bytes_moved(self) -> int:
        return self.source.bytes_moved() + self.conv.bytes_moved()

    def __str__(self) -> str:
        return f"{self.source}; {self.conv}"
