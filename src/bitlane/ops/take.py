"""take: look integers up, so that tokens can go from one program to another without the host."""

from dataclasses import dataclass

import numpy as np

from bitlane.ops.node import Host, Node, emit
from bitlane.tensor import I32, Tensor

NOWHERE = -1


@dataclass(eq=False)
class Take(Node):
    """All are int32 vectors."""

    NAME = "take"

    out: Tensor
    values: Tensor
    places: Tensor  # for each result, one in `values`, or NOWHERE
    others: Tensor  # the results for NOWHERE; it may be `out`

    def define(self, host: Host) -> None:
        places = host(self.places)
        host(self.out)[...] = np.where(places == NOWHERE, host(self.others), host(self.values)[places])


def take(values: Tensor, places: Tensor, others: Tensor, out: Tensor | None = None) -> Tensor:
    out = out or Tensor.empty(places.shape, I32)
    emit(Take(out, values, places, others))
    return out
