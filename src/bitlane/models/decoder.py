"""What every architecture is: an embedding, a stack of layers, a norm and a head."""

from collections.abc import Callable
from dataclasses import replace

from bitlane import ops
from bitlane.models.layers import Layer, Linear, Norm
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
        self.layers = [layer(p.of_layer(index)) for index in range(s.depth)]
        last = replace(p, layer=s.depth - 1)
        self.norm = Norm(last, final_norm, s.width, s.eps)
        self.head = Linear(last, "output", s.vocabulary, s.width, tied_to="token_embd")

    def __call__(self, tokens: Tensor, position: Tensor, logits: Tensor) -> None:
        """Fills in the logits of as many of the last tokens as `logits` has rows."""
        x = ops.get_rows(self.embedding, tokens)
        x = ops.mul(x, self.embedding_scale) if self.embedding_scale else x
        for layer in self.layers:
            x = layer(x, position)
        self.head(self.norm(x[-logits.shape[0] :]), logits)
