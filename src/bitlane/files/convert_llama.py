"""How a checkpoint of the llama architecture becomes a GGUF file."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from numpy.typing import NDArray

from bitlane.files.checkpoint import Recipe, Sizes, Weight, require_setting

LLAMA3_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class Config(Sizes):
    rope_base: float
    llama3_scaling: tuple[float, ...]  # the values of LLAMA3_SCALING, or empty


def recipe(raw: dict[str, Any]) -> Recipe:
    config = _config(raw)
    keys = config.keys | {
        "rope.dimension_count": config.head_size,
        "rope.freq_base": config.rope_base,
    }
    return Recipe(
        "llama",
        config.vocabulary,
        config.width,
        bool(raw.get("tie_word_embeddings")),
        keys,
        weights=lambda _: _weights(config),
        redundant=r"rotary_emb\.inv_freq$",  # which follows from config.json
        computed={"rope_freqs.weight": _rope_factors(config)} if config.llama3_scaling else {},
    )


def _config(raw: dict[str, Any]) -> Config:
    # transformers 5 moved the base and the scaling into rope_parameters.
    rope = {"rope_theta": raw.get("rope_theta", 10000.0)}
    rope |= raw.get("rope_parameters") or raw.get("rope_scaling") or {}
    rope.setdefault("rope_type", rope.get("type", "default"))
    require_setting("hidden_act", raw.get("hidden_act", "silu"), "silu")
    require_setting("rope_type", rope["rope_type"], "default", "llama3")
    require_setting("partial_rotary_factor", (rope | raw).get("partial_rotary_factor") or 1, 1)
    width, heads = int(raw["hidden_size"]), int(raw["num_attention_heads"])
    return Config(
        layers=int(raw["num_hidden_layers"]),
        width=width,
        feed_forward=int(raw["intermediate_size"]),
        heads=heads,
        kv_heads=int(raw.get("num_key_value_heads") or heads),
        head_size=int(raw.get("head_dim") or width // heads),
        vocabulary=int(raw["vocab_size"]),
        context=int(raw.get("max_position_embeddings", 2048)),
        norm_epsilon=float(raw.get("rms_norm_eps", 1e-6)),
        rope_base=float(rope["rope_theta"]),
        llama3_scaling=tuple(float(rope[key]) for key in LLAMA3_SCALING if rope["rope_type"] == "llama3"),
    )


def _rope_factors(config: Config) -> NDArray[np.float32]:
    """What Llama 3 divides each frequency by: 1 for fast ones, `factor` for slow ones, a blend between."""
    factor, slow_turns, fast_turns, trained_context = config.llama3_scaling
    frequencies = config.rope_base ** -(np.arange(0, config.head_size, 2) / config.head_size)
    turns = trained_context * frequencies / (2 * math.pi)
    factors: NDArray[np.float64] = 1 / np.interp(turns, [slow_turns, fast_turns], [1 / factor, 1])
    return factors.astype(np.float32)


def _paired(head_size: int, values: NDArray[Any]) -> NDArray[Any]:
    """transformers rotates the halves of a head, and GGUF's llama adjacent pairs."""
    return values.reshape(-1, 2, head_size // 2, values.shape[-1]).swapaxes(1, 2)


def _weights(config: Config) -> Iterator[Weight]:
    width, hidden = config.width, config.feed_forward
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    for layer in range(config.layers):
        for name, source, shape in (
            ("attn_norm", "input_layernorm", (width,)),
            ("attn_q", "self_attn.q_proj", (queries, width)),
            ("attn_k", "self_attn.k_proj", (keys, width)),
            ("attn_v", "self_attn.v_proj", (keys, width)),
            ("attn_output", "self_attn.o_proj", (width, queries)),
            ("ffn_norm", "post_attention_layernorm", (width,)),
            ("ffn_gate", "mlp.gate_proj", (hidden, width)),
            ("ffn_up", "mlp.up_proj", (hidden, width)),
            ("ffn_down", "mlp.down_proj", (width, hidden)),
        ):
            arrange = partial(_paired, config.head_size) if name in ("attn_q", "attn_k") else np.asarray
            yield Weight(f"blk.{layer}.{name}.weight", f"model.layers.{layer}.{source}.weight", shape, arrange)
    yield Weight("output_norm.weight", "model.norm.weight", (width,))
