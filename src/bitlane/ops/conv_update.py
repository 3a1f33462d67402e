"""conv_update: causal_conv with no window, straight from the states and the inputs. The fusion pass makes it."""

from dataclasses import dataclass

from bitlane.ops.causal_conv import Convolution
from bitlane.ops.node import Host
from bitlane.tensor import Tensor


@dataclass(eq=False, kw_only=True)
class ConvUpdate(Convolution):
    NAME = "conv_update"

    x: Tensor  # (rows, channels)
    input_gate: Tensor | None = None  # multiplies x, whose shape it has
    output_gate: Tensor | None = None  # multiplies the result

    def define(self, host: Host) -> None:
        for rows, span in self.batch.decode(host(self.batch.words)):
            x = host(self.x)[rows] * (host(self.input_gate)[rows] if self.input_gate else 1)
            result = self.convolved(host, span, host(self.states)[span.source], x)
            host(self.out)[rows] = result * (host(self.output_gate)[rows] if self.output_gate else 1)
