"""conv_update: concat, causal_conv and the copy back into the state, in place. The fusion pass makes it."""

from dataclasses import dataclass

import numpy as np

from bitlane.ops.causal_conv import Convolution
from bitlane.ops.node import Host
from bitlane.tensor import Tensor


@dataclass(eq=False, kw_only=True)
class ConvUpdate(Convolution):
    NAME = "conv_update"
    UPDATES = ("state",)

    state: Tensor  # (channels, width - 1): the latest inputs, oldest first
    x: Tensor  # (tokens, channels)
    input_gate: Tensor | None = None  # multiplies x, whose shape it has
    output_gate: Tensor | None = None  # multiplies the result

    def define(self, host: Host) -> None:
        x = host(self.x) * (host(self.input_gate) if self.input_gate else 1)
        window = np.concatenate([host(self.state), x.T], axis=1)
        host(self.out)[...] = self.convolved(host, window) * (host(self.output_gate) if self.output_gate else 1)
        host(self.state)[...] = window[:, len(x) :]
