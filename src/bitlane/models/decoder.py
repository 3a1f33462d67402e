"""What every architecture is: an embedding, a stack of layers, a norm and a head."""

from collections.abc import Callable
from dataclasses import replace
from itertools import accumulate

from bitlane import ops
from bitlane.models.layers import Layer, Linear, Norm
from bitlane.models.lora import LowRank
from bitlane.models.parameters import Parameters
from bitlane.models.settings import DecoderSettings
from bitlane.tensor import Tensor


class Decoder:
    def __init__(
        self, p: Parameters, s: DecoderSettings, layer: Callable[[Parameters], Layer], final_norm: str = "output_norm"
    ) -> None:
        self.settings, self.vocabulary, self.trained_context = s, s.vocabulary, s.trained_context
        self.embedding = p.matrix("token_embd.weight", s.vocabulary, s.width)
        self.embedding_scale = p.optional("token_embd.scale", 1)
        self.adapted = LowRank.of(p, "token_embd", self.embedding)
        self.layers = [layer(p.of_layer(index)) for index in range(s.depth)]
        last = replace(p, layer=s.depth - 1)
        self.norm = Norm(last, final_norm, s.width, s.eps)
        self.output = Linear(last, "output", s.vocabulary, s.width, tied_to="token_embd")

    def embed(self, tokens: Tensor) -> Tensor:
        x = ops.get_rows(self.embedding, tokens)
        x = ops.mul(x, self.embedding_scale) if self.embedding_scale else x
        return self.adapted.after_lookup(x, tokens) if self.adapted else x

    def run(self, x: Tensor, batch: ops.Batch) -> list[Tensor]:
        """The residual stream before each layer, which a drafter may tap, and then after the last."""
        return list(accumulate(self.layers, lambda x, layer: layer(x, batch), initial=x))

    def head(self, x: Tensor, logits: Tensor) -> None:
        self.output(self.norm(x), logits)
