"""The settings that every architecture has. Each adds its own, in one record that it reads before it builds."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from typing import Self, TypeVar

from bitlane.models.keys import Keys, find_tensor, unsupported, unusable

T = TypeVar("T")

# Settings that other architectures use, with the values at which they do nothing.
NEUTRAL_SETTINGS = {
    "attention.causal": (True,),
    "attention.max_alibi_bias": (0,),
    "attention.clamp_kqv": (0,),
    "attention.scale": (0,),
    "attention.output_scale": (0, 1),
    "attention.value_scale": (0, 1),
    "attention.temperature_scale": (0,),
    "attention.shared_kv_layers": (0,),
    "attn_logit_softcapping": (0,),
    "router_logit_softcapping": (0,),
    "final_logit_softcapping": (0,),
    "embedding_scale": (0, 1),
    "residual_scale": (0, 1),
    "logit_scale": (0, 1),
    "hidden_activation": ("silu", "swish", "swiglu"),
    "swiglu_clamp": (0,),
    "swiglu_clamp_exp": (0,),
    "swiglu_clamp_shexp": (0,),
    "use_parallel_residual": (False,),
    "num_loops": (0, 1),
    "pooling_type": (0,),
}


@dataclass(frozen=True)
class DecoderSettings:
    width: int
    depth: int
    prediction_blocks: int  # follow the layers, predict further tokens, and are no part of the forward pass
    vocabulary: int
    trained_context: int
    eps: float
    embedding_factor: float = 1.0
    logit_cap: float = 0.0  # if any

    @classmethod
    def read(cls, keys: Keys, own: Collection[str] = ()) -> Self:
        """`own` names the keys that the architecture implements, and that others refuse."""
        file = keys.file
        for key, neutral in NEUTRAL_SETTINGS.items():
            if key not in own:
                keys.require(key, *neutral)
        if rotation := next((key for key in file.metadata if "hadamard" in key.split(".")), None):
            raise unsupported(file, f"Hadamard-rotated weights ({rotation!r:.60})")
        trained_context = keys.count("context_length", most=2**63)
        window = "attention.sliding_window"
        if window not in own and 0 < keys.count(window, 0, least=0) < trained_context:
            raise unsupported(file, "sliding-window attention")

        blocks = keys.count("block_count")
        prediction_blocks = keys.count("nextn_predict_layers", 0, least=0, most=blocks - 1)
        for layer in range(blocks - prediction_blocks):
            find_tensor(file, f"blk.{layer}.attn_norm.weight")
        vocabulary = keys.rows("token_embd.weight")
        if isinstance(listed := file.metadata.get("tokenizer.ggml.tokens"), list) and len(listed) > vocabulary:
            raise unusable(file, f"the tensor token_embd.weight has {vocabulary} rows for {len(listed)} tokens")
        return cls(
            width=keys.count("embedding_length"),
            depth=blocks - prediction_blocks,
            prediction_blocks=prediction_blocks,
            vocabulary=vocabulary,
            trained_context=trained_context,
            eps=keys.real("attention.layer_norm_rms_epsilon", keys.value("attention.layer_norm_epsilon", 0) or None),
        )

    def each_layer(self, keys: Keys, read: Callable[[Keys], T]) -> tuple[T, ...]:
        return tuple(read(keys.of_layer(layer)) for layer in range(self.depth))


def hidden_width(keys: Keys) -> int:
    """Of a feed-forward net. Some writers' `feed_forward_length` is not the true one, so the tensor tells."""
    return keys.rows("ffn_gate.weight")
