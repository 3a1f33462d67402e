"""add_low_rank: base + x @ factor, where x has few columns. It is the second half of a LoRA adapter's product."""

from dataclasses import dataclass

from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import Tensor

RANK_RUN = 16  # a rank is a multiple of this


@dataclass(eq=False)
class AddLowRank(Node):
    """The fusion pass gives one node several updates, or a residual."""

    NAME = "add_low_rank"
    WRITES = ("outs",)

    outs: tuple[Tensor, ...]  # (tokens, width)
    bases: tuple[Tensor, ...]  # (tokens, width)
    xs: tuple[Tensor, ...]  # (tokens, rank)
    factors: tuple[Tensor, ...]  # (rank, width), constant
    residual: Tensor | None = None  # added to the only out

    def updates(self) -> list[tuple[Tensor, Tensor, Tensor, Tensor]]:
        return list(zip(self.outs, self.bases, self.xs, self.factors, strict=True))

    def define(self, host: Host) -> None:
        for out, base, x, factor in self.updates():
            host(out)[...] = host(base) + host(x) @ host(factor) + (host(self.residual) if self.residual else 0)


def add_low_rank(base: Tensor, x: Tensor, factor: Tensor) -> Tensor:
    out = Tensor.empty(base.shape)
    emit(AddLowRank((out,), (base,), (x,), (factor,)))
    return out
