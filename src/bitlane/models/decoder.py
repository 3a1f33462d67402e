"""What every architecture is: an embedding, a stack of layers, a norm and a head."""

from collections.abc import Callable
from dataclasses import replace

from bitlane import ops
from bitlane.models.layers import Linear, Norm
from bitlane.models.lora import EMBEDDING, LowRank
from bitlane.models.parameters import Parameters
from bitlane.models.settings import DecoderSettings
from bitlane.tensor import Tensor


class Embedding:
    def __init__(self, p: Parameters, name: str, rows: int, width: int, factor: float = 1.0) -> None:
        self.table = p.table(f"{name}.weight", rows, width)
        self.scale, self.adapted = (
            p.optional(f"{name}.scale", 1),
            LowRank.of(p, name, self.table) if name == EMBEDDING else None,
        )
        self.factor = p.number(f"{name}.factor", factor) if factor != 1 else None

    def __call__(self, tokens: Tensor) -> Tensor:
        x = ops.get_rows(self.table, tokens)
        x = ops.mul(x, self.scale) if self.scale else x
        x = self.adapted.after_lookup(x, tokens) if self.adapted else x
        return ops.mul(x, self.factor) if self.factor else x


class Decoder:
    def __init__(
        self,
        p: Parameters,
        s: DecoderSettings,
        layer: Callable[[Parameters], Callable[..., Tensor]],
        final_norm: Callable[[Parameters], Norm] | None = None,
        layer_inputs: Callable[[Tensor, ops.Batch], list[Tensor]] | None = None,
        tail: int = 0,
    ) -> None:
        """A layer takes the stream and the batch, and then its share of what `layer_inputs` makes of the embedding.

        The last `tail` layers keep nothing of a row, so they can leave out those whose logits nobody wants.
        """
        self.tail = range(s.depth - tail, s.depth)
        self.settings, self.vocabulary, self.trained_context = s, s.vocabulary, s.trained_context
        self.embed = Embedding(p, "token_embd", s.vocabulary, s.width, s.embedding_factor)
        self.layers, self.layer_inputs = [layer(p.of_layer(index)) for index in range(s.depth)], layer_inputs
        last = replace(p, layer=s.depth - 1)
        self.norm = final_norm(last) if final_norm else Norm(last, "output_norm", s.width, s.eps)
        self.output = Linear(last, "output", s.vocabulary, s.width, tied_to="token_embd")
        self.logit_cap = last.number("logit_cap", s.logit_cap) if s.logit_cap else None

    def run(self, x: Tensor, batch: ops.Batch, depth: int | None = None) -> list[Tensor]:
        """The residual stream before each layer, which a drafter may tap, and then after the last, or so many."""
        return self._through(range(len(self.layers))[:depth], x, x, batch)

    def finish(self, x: Tensor, batch: ops.Batch) -> Tensor:
        """Takes rows of the stream before the tail through it."""
        return self._through(self.tail, x, self.embed(batch.tokens), batch)[-1]

    def _through(self, layers: range, x: Tensor, embedding: Tensor, batch: ops.Batch) -> list[Tensor]:
        streams, inputs = [x], self.layer_inputs(embedding, batch) if self.layer_inputs else []
        for index in layers:
            streams.append(self.layers[index](streams[-1], batch, *inputs[index : index + 1]))
        return streams

    def head(self, x: Tensor, logits: Tensor) -> None:
        if self.logit_cap:
            ops.soft_cap(self.output(self.norm(x)), self.logit_cap, logits)
        else:
            self.output(self.norm(x), logits)
