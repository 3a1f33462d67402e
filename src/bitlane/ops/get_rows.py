"""get_rows: look rows up in a matrix of any type, and decode them."""

from dataclasses import dataclass

from bitlane.ops.node import Host, Node, Operand, emit
from bitlane.tensor import Tensor


@dataclass(eq=False)
class GetRows(Node):
    NAME = "get_rows"

    out: Tensor  # (tokens, k), of any float type
    table: Operand  # (rows, k)
    ids: Tensor  # int32 (tokens,); an id out of range gives a row of NaN

    def define(self, host: Host) -> None:
        ids, out = host(self.ids), host(self.out)
        known = (ids >= 0) & (ids < self.table.shape[0])
        out[...] = host.floats(self.table, ids * known)
        out[~known] = float("nan")

    def bytes_moved(self) -> int:
        return self.out.nbytes + self.table.nbytes // self.table.shape[0] * self.ids.size


def get_rows(table: Operand, ids: Tensor, out: Tensor | None = None) -> Tensor:
    out = out or Tensor.empty((ids.size, table.shape[-1]))
    emit(GetRows(out, table, ids))
    return out
