"""How a checkpoint of Zamba becomes a GGUF file. llama.cpp has no such architecture, so the layout is a fork's."""

import math
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from bitlane.files.checkpoint import Recipe, Sizes, Weight, require_setting

MOST_LAYERS = 2**16


@dataclass(frozen=True)
class Config(Sizes):
    inner: int  # Mamba's channels
    groups: int
    rank: int
    state_size: int
    taps: int


def recipe(raw: dict[str, Any]) -> Recipe:
    config = _config(raw)
    hybrids = _hybrid_layers(raw, config.layers)
    keys = config.keys | {
        "attention.head_count_kv": [config.kv_heads * (layer in hybrids) for layer in range(config.layers)],
        "rope.dimension_count": 0,
        "ssm.conv_kernel": config.taps,
        "ssm.inner_size": config.inner,
        "ssm.state_size": config.state_size,
        "ssm.time_step_rank": config.rank,
        "ssm.group_count": config.groups,
    }
    return Recipe(
        "zamba",
        config.vocabulary,
        config.width,
        bool(raw.get("tie_word_embeddings", True)),
        keys,
        weights=lambda found: _weights(config, hybrids, found),
        redundant=r"\.shared_transf\.",  # further copies of the shared block
    )


def _config(raw: dict[str, Any]) -> Config:
    require_setting("hidden_act", raw.get("hidden_act", "gelu"), "gelu")
    require_setting("hidden_mamba_act", raw.get("hidden_mamba_act", "silu"), "silu")
    width, heads, rank = int(raw["hidden_size"]), int(raw["num_attention_heads"]), raw.get("mamba_dt_rank", "auto")
    config = Config(
        layers=int(raw["num_hidden_layers"]),
        width=width,
        feed_forward=int(raw["intermediate_size"]),
        heads=heads,
        kv_heads=int(raw.get("num_key_value_heads") or heads),
        head_size=int(raw.get("attention_head_dim") or 2 * width // heads),
        vocabulary=int(raw["vocab_size"]),
        context=int(raw.get("max_position_embeddings", 4096)),
        norm_epsilon=float(raw.get("rms_norm_eps", 1e-5)),
        inner=int(raw.get("mamba_expand", 2)) * width,
        groups=int(raw.get("n_mamba_heads", 2)),
        rank=math.ceil(width / 16) if rank == "auto" else int(rank),
        state_size=int(raw.get("mamba_d_state", 16)),
        taps=int(raw.get("mamba_d_conv", 4)),
    )
    if config.layers > MOST_LAYERS:
        raise ValueError(f"the model's layers is {config.layers}")
    return config


def _hybrid_layers(raw: dict[str, Any], layers: int) -> list[int]:
    """Those that run the shared block."""
    if kinds := raw.get("layers_block_type") or raw.get("layer_types"):
        return [layer for layer in range(layers) if kinds[layer] == "hybrid"]
    return [2, *range(3 + int(raw.get("attn_layer_offset", 4)), layers, int(raw.get("attn_layer_period", 6)))]


def _weights(config: Config, hybrids: list[int], found: Collection[str]) -> Iterator[Weight]:
    def placed(weights: Iterator[Weight], layer: int, home: str) -> Iterator[Weight]:
        return (replace(w, name=f"blk.{layer}.{w.name}", source=f"model.layers.{home}.{w.source}") for w in weights)

    for layer in range(config.layers):
        home = f"{layer}.mamba_decoder" if layer in hybrids else str(layer)
        yield from placed(_mamba(config, has_bias=f"model.layers.{home}.mamba.conv1d.bias" in found), layer, home)
        if layer in hybrids:
            yield Weight(f"blk.{layer}.ssm_mix.weight", f"model.layers.{layer}.linear.weight", (config.width,) * 2)
    if hybrids:  # any of them may have been saved as the one that has the block
        kept = [n for n in hybrids if f"model.layers.{n}.shared_transf.input_layernorm.weight" in found] or hybrids
        yield from placed(_shared_block(config), hybrids[0], f"{kept[0]}.shared_transf")
    yield Weight("output_norm.weight", "model.final_layernorm.weight", (config.width,))


def _mamba(config: Config, *, has_bias: bool) -> Iterator[Weight]:
    width, inner, state_size = config.width, config.inner, config.state_size
    by_group = config.groups, inner // config.groups
    yield Weight("attn_norm.weight", "input_layernorm.weight", (width,))
    # In the checkpoint, each channel's input and gate are neighbours.
    yield Weight("ssm_in.weight", "mamba.in_proj.weight", (2 * inner, width), lambda w: np.vstack([w[::2], w[1::2]]))
    yield Weight("ssm_conv1d.weight", "mamba.conv1d.weight", (inner, 1, config.taps), exact_shape=(inner, config.taps))
    if has_bias:
        yield Weight("ssm_conv1d.bias", "mamba.conv1d.bias", (inner,))
    yield Weight("ssm_x.weight", "mamba.x_proj_weight", (config.groups, config.rank + 2 * state_size, by_group[1]))
    yield Weight("ssm_dt.weight", "mamba.dt_proj_weight", (*by_group, config.rank))
    yield Weight("ssm_dt.bias", "mamba.dt_proj_bias", by_group, exact_shape=(inner,))
    yield Weight(
        "ssm_a", "mamba.A_log", (*by_group, state_size), lambda w: -np.exp(w.astype("f4")), (inner, state_size)
    )
    yield Weight("ssm_d", "mamba.D", by_group, exact_shape=(inner,))
    yield Weight("ssm_out.weight", "mamba.out_proj.weight", (width, inner))


def _shared_block(config: Config) -> Iterator[Weight]:
    width, hidden = config.width, config.feed_forward
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    for name, source, shape in (
        ("post_attention_norm", "input_layernorm", (2 * width,)),
        ("attn_q", "self_attn.q_proj", (queries, 2 * width)),
        ("attn_k", "self_attn.k_proj", (keys, 2 * width)),
        ("attn_v", "self_attn.v_proj", (keys, 2 * width)),
        ("attn_output", "self_attn.o_proj", (width, queries)),
        ("ffn_norm", "pre_ff_layernorm", (width,)),
        ("ffn_gate", "feed_forward.gate_proj", (hidden, width)),
        ("ffn_up", "feed_forward.up_proj", (hidden, width)),
        ("ffn_down", "feed_forward.down_proj", (width, hidden)),
    ):
        yield Weight(f"{name}.weight", f"{source}.weight", shape)
