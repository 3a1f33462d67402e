"""Gemma 4: Gemma 3, with any of experts beside the feed-forward net, an input for each layer, and shared caches."""

import math
from dataclasses import dataclass, replace
from typing import Self

from bitlane import ops
from bitlane.models import gemma3
from bitlane.models.attention import AttentionSettings, SelfAttention
from bitlane.models.decoder import Decoder, Embedding
from bitlane.models.experts import ExpertSettings, MixtureOfExperts
from bitlane.models.keys import Keys, unusable
from bitlane.models.layers import Linear, Norm
from bitlane.models.parameters import Parameters
from bitlane.models.settings import DecoderSettings, hidden_width
from bitlane.tensor import Tensor

SHARING_KEY = "attention.shared_kv_layers"


@dataclass(frozen=True)
class Settings:
    decoder: DecoderSettings
    attention: tuple[AttentionSettings, ...]  # for each layer
    hidden: tuple[int, ...]
    experts: tuple[ExpertSettings | None, ...]
    caches: int  # the first so many layers have one
    input_width: int  # of each layer's own input, if any

    @classmethod
    def read(cls, keys: Keys) -> Self:
        def experts(keys: Keys) -> ExpertSettings | None:
            return replace(ExpertSettings.read(keys), trained_scales=True) if keys.has("ffn_gate_inp.weight") else None

        decoder = gemma3.read_decoder(keys, SHARING_KEY, logit_cap=30)
        return cls(
            decoder,
            decoder.each_layer(keys, lambda keys: replace(gemma3.read_attention(keys, None, "_swa"), scale=1.0)),
            decoder.each_layer(keys, hidden_width),
            decoder.each_layer(keys, experts),
            caches=decoder.depth - keys.count(SHARING_KEY, 0, least=0, most=decoder.depth - 1),
            input_width=keys.count("embedding_length_per_layer_input", 0, least=0),
        )


class DenseAndExperts:
    """Two branches, each between norms of its own. The router has a third view of the stream."""

    def __init__(self, p: Parameters, s: DecoderSettings, dense: gemma3.NormedFeedForward, own: ExpertSettings) -> None:
        self.dense, self.experts, self.eps = dense, MixtureOfExperts(p, s.width, own, ops.gelu_tanh_mul), s.eps
        self.after_dense, self.before_experts, self.after_experts = (
            Norm(p, name, s.width, s.eps) for name in ("post_ffw_norm_1", "pre_ffw_norm_2", "post_ffw_norm_2")
        )
        router_norm = p.values("ffn_gate_inp_norm.weight", s.width) / math.sqrt(s.width)
        self.router_norm = p.constant(f"{p.prefix}ffn_gate_inp_norm", router_norm)

    def __call__(self, x: Tensor) -> Tensor:
        ids, shares = self.experts.route(ops.rms_norm(x, self.router_norm, self.eps))
        dense = self.after_dense(self.dense(x))
        mixed = ops.mix_experts(self.experts.routed(self.before_experts(x), ids), shares)
        return ops.add(dense, self.after_experts(mixed))


class LayerInputs:
    """For each layer, the sum of an embedding of its own and a projection of the first, over the root of two."""

    def __init__(self, p: Parameters, s: Settings) -> None:
        self.depth, width, all_widths = s.decoder.depth, s.decoder.width, s.decoder.depth * s.input_width
        self.embedding = Embedding(
            p, "per_layer_token_embd", s.decoder.vocabulary, all_widths, math.sqrt(s.input_width)
        )
        self.project = Linear(p, "per_layer_model_proj", all_widths, width)
        # Dividing a norm's input by the root of the width is the same as multiplying its epsilon by the width.
        self.norm = Norm(p, "per_layer_proj_norm", s.input_width, s.decoder.eps * width)
        self.factor = p.number("per_layer_factor", math.sqrt(1 / 2))

    def __call__(self, x: Tensor, batch: ops.Batch) -> list[Tensor]:
        projected = self.norm(self.project(x).reshape(batch.rows, self.depth, -1)).reshape(batch.rows, -1)
        inputs = ops.mul(ops.add(self.embedding(batch.tokens), projected), self.factor)
        return [inputs.reshape(batch.rows, self.depth, -1)[:, layer] for layer in range(self.depth)]


class Layer:
    def __init__(self, p: Parameters, s: Settings, latest: dict[int, SelfAttention]) -> None:
        """`latest` has the last layer so far that has a cache, for each window."""
        own, experts, width = s.attention[p.layer], s.experts[p.layer], s.decoder.width
        if p.layer >= s.caches and own.window not in latest:
            raise unusable(p.file, f"layer {p.layer} has no earlier layer of its kind whose cache it could share")
        cache_of = latest[own.window] if p.layer >= s.caches else None
        mixer = SelfAttention(p, s.decoder, own, normed=True, normed_values=True, cache_of=cache_of)
        latest[own.window] = cache_of or mixer
        dense = gemma3.NormedFeedForward(p, s.decoder, s.hidden[p.layer])
        self.block = gemma3.Block(
            p, s.decoder, mixer, DenseAndExperts(p, s.decoder, dense, experts) if experts else dense
        )
        if s.input_width:
            self.input_gate = Linear(p, "inp_gate", s.input_width, width)
            self.input_out = Linear(p, "proj", width, s.input_width)
            self.input_norm = Norm(p, "post_norm", width, s.decoder.eps)
        self.scale = p.optional("layer_output_scale.weight", 1)

    def __call__(self, x: Tensor, batch: ops.Batch, own_input: Tensor | None = None) -> Tensor:
        x = self.block(x, batch)
        if own_input:
            x = ops.add(x, self.input_norm(self.input_out(ops.gelu_tanh_mul(self.input_gate(x), own_input))))
        return ops.mul(x, self.scale) if self.scale else x


def build(p: Parameters) -> Decoder:
    s = Settings.read(p.keys)
    latest: dict[int, SelfAttention] = {}
    layer_inputs = LayerInputs(p, s) if s.input_width else None
    return Decoder(
        p, s.decoder, lambda p: Layer(p, s, latest), layer_inputs=layer_inputs, tail=s.decoder.depth - s.caches
    )
