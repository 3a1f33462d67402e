"""What every architecture is: an embedding, a stack of layers, a norm and a head."""

from collections.abc import Callable
from dataclasses import replace

from bitlane import ops
from bitlane.models.layers import Layer, Linear, Norm
from bitlane.models.parameters import Parameters
from bitlane.tensor import Tensor

# Settings that other architectures use, with the values at which they do nothing.
NEUTRAL_SETTINGS = {
    "attention.causal": (True,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "attention.scale": (0,),
    "attn_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "pooling_type": (0,),
}


class Decoder:
    def __init__(self, p: Parameters, layer: Callable[[Parameters], Layer], final_norm: str = "output_norm") -> None:
        for key, neutral in NEUTRAL_SETTINGS.items():
            p.require(key, *neutral)
        self.trained_context = p.count("context_length", most=2**63)
        if 0 < p.count("attention.sliding_window", 0, least=0) < self.trained_context:
            raise p.unsupported("sliding-window attention")
        blocks = p.count("block_count")
        # Blocks that predict further tokens come last, and are no part of the forward pass.
        depth = blocks - p.count("nextn_predict_layers", 0, least=0, most=blocks - 1)

        self.vocabulary = p.rows("token_embd.weight")
        if isinstance(listed := p.file.metadata.get("tokenizer.ggml.tokens"), list) and len(listed) > self.vocabulary:
            raise p.unusable(f"the tensor token_embd.weight has {self.vocabulary} rows for {len(listed)} tokens")
        self.embedding = p.matrix("token_embd.weight", self.vocabulary, p.width)
        self.layers = [layer(p.of_layer(index)) for index in range(depth)]
        last = replace(p, layer=depth - 1)
        self.norm = Norm(last, final_norm)
        self.head = Linear(last, "output" if p.has("output.weight") else "token_embd", self.vocabulary, p.width)

    def __call__(self, tokens: Tensor, position: Tensor, logits: Tensor) -> None:
        """Fills in the logits of as many of the last tokens as `logits` has rows."""
        x = ops.get_rows(self.embedding, tokens)
        for layer in self.layers:
            x = layer(x, position)
        self.head(self.norm(x[-logits.shape[0] :]), logits)
