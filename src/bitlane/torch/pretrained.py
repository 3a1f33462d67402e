"""A GGUF language model as a transformers one: its configuration, its names, and the converter's changes undone."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import nn

from bitlane import models
from bitlane.errors import BitlaneError
from bitlane.files.gguf_file import read_gguf, require_model
from bitlane.files.hub import resolve_model
from bitlane.models.attention import SelfAttention
from bitlane.models.layouts import plain_layout
from bitlane.models.parameters import Parameters
from bitlane.models.qwen35 import GatedDeltaNet
from bitlane.tensor import Array
from bitlane.text.markers import Markers
from bitlane.text.tokens import TokenList
from bitlane.torch.loading import DeviceName, Source, fill
from bitlane.torch.memory import check_dtype, checked_device

if TYPE_CHECKING:
    from transformers import PreTrainedModel

MODEL_TYPES = {"llama": "llama", "qwen3": "qwen3", "qwen35": "qwen3_5_text"}
# A weight and a bias go by the same entry.
NAMES = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
LAYER_NAMES = {
    "attn_norm": "input_layernorm",
    "attn_q": "self_attn.q_proj",
    "attn_k": "self_attn.k_proj",
    "attn_v": "self_attn.v_proj",
    "attn_output": "self_attn.o_proj",
    "attn_q_norm": "self_attn.q_norm",
    "attn_k_norm": "self_attn.k_norm",
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_a": "linear_attn.A_log",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "ffn_gate": "mlp.gate_proj",
    "ffn_up": "mlp.up_proj",
    "ffn_down": "mlp.down_proj",
}


def from_pretrained(
    path_or_hub_id: str | os.PathLike[str], *, device: DeviceName = "cpu", dtype: torch.dtype = torch.float32
) -> PreTrainedModel:
    """A transformers causal LM with packed weights, in eval mode. `dtype` is that of its activations."""
    try:
        from transformers import AutoConfig, AutoModelForCausalLM
    except ImportError:
        raise BitlaneError("from_pretrained needs transformers: pip install transformers") from None
    check_dtype(dtype)
    device = None if device is None else checked_device(device)
    file = read_gguf(resolve_model(path_or_hub_id))
    require_model(file)
    p = Parameters(plain_layout(file))
    if p.keys.architecture not in MODEL_TYPES:
        raise BitlaneError(
            f"{file.path} has the architecture {p.keys.architecture!r:.40}, and from_pretrained knows "
            f"{', '.join(MODEL_TYPES)}; use bitlane.load or load_into"
        )
    # Our own build of the model reads no matrices. It checks the file, and knows the sizes that the file leaves out.
    decoder: Any = models.build(p)
    settings = _settings(p, decoder) | _special_tokens(file.metadata)
    with torch.device("meta"):
        config = AutoConfig.for_model(MODEL_TYPES[p.keys.architecture], **settings)
        model: PreTrainedModel = AutoModelForCausalLM.from_config(config, dtype=dtype)

    # A file may scale each frequency, which no configuration can say.
    rotary = model.get_submodule("model.rotary_emb")
    rope = next(block.mixer for block in decoder.layers if isinstance(block.mixer, SelfAttention)).settings.rope
    assert rope
    rotary.attention_scaling = rope.magnitude
    for name in dict(rotary.named_buffers()):
        setattr(rotary, name, torch.from_numpy(rope.frequencies(p)))
    if p.has("rope_freqs.weight") or (rope.stretch, rope.magnitude) != (1, 1):
        model.beyond_config = "the file's scaled rotary frequencies"
    sources = dict(_sources(p, decoder))
    sources.setdefault("lm_head.weight", sources["model.embed_tokens.weight"])
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear) and f"{name}.bias" in sources and layer.bias is None:
            model.beyond_config = f"the bias of {name}"
            layer.bias = nn.Parameter(layer.weight.new_empty(layer.out_features))
    fill(model, sources, file.path, device)
    return model.eval()


def _settings(p: Parameters, decoder: Any) -> dict[str, Any]:
    mixers = {type(block.mixer): block.mixer for block in decoder.layers}
    if SelfAttention not in mixers:
        raise BitlaneError(f"{p.file.path} has no attention layer, which transformers needs; use bitlane.load")
    attention = mixers[SelfAttention]
    rope = {"rope_type": "default", "rope_theta": attention.settings.rope.base}
    settings = {
        "vocab_size": decoder.vocabulary,
        "hidden_size": decoder.settings.width,
        "intermediate_size": p.keys.rows("blk.0.ffn_gate.weight"),
        "num_hidden_layers": len(decoder.layers),
        "num_attention_heads": attention.heads,
        "num_key_value_heads": attention.settings.key_heads,
        "head_dim": attention.size,
        "max_position_embeddings": decoder.trained_context,
        "rms_norm_eps": decoder.norm.eps,
        "rope_parameters": rope,
        "attention_bias": all(
            p.has(f"blk.{layer}.attn_{part}.bias")
            for layer in range(len(decoder.layers))
            for part in ("q", "k", "v", "output")
        ),
        "tie_word_embeddings": False,  # transformers can tie only parameters; a shared source ties packed weights
    }
    if p.keys.architecture != "qwen35":
        p.keys.require("rope.dimension_count", attention.size)
        return settings
    rope["partial_rotary_factor"] = 2 * attention.frequencies.size / attention.size
    return settings | {
        "layer_types": [
            "linear_attention" if isinstance(block.mixer, GatedDeltaNet) else "full_attention"
            for block in decoder.layers
        ],
        "linear_conv_kernel_dim": p.keys.count("ssm.conv_kernel"),
        "linear_key_head_dim": p.keys.count("ssm.state_size"),
        "linear_value_head_dim": p.keys.count("ssm.state_size"),
        "linear_num_key_heads": p.keys.count("ssm.group_count"),
        "linear_num_value_heads": p.keys.count("ssm.time_step_rank"),
    }


def _special_tokens(metadata: Mapping[str, Any]) -> dict[str, Any]:
    if "tokenizer.ggml.tokens" not in metadata:
        return dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id"))
    tokens = TokenList(metadata)
    ends = sorted(Markers.read(tokens, metadata).ends, key=lambda id: (id != tokens.declared("eos"), id))
    return {
        "bos_token_id": tokens.declared("bos"),
        "eos_token_id": ends or None,
        "pad_token_id": tokens.declared("padding"),
    }


def _sources(p: Parameters, decoder: Any) -> Iterator[tuple[str, Source]]:
    """A tensor with no name in transformers keeps its own, and is then reported as extra."""
    for name, stored in p.file.stored.items():
        if name.endswith(".scale"):  # it goes with its matrix
            continue
        source, prefix, names, mixer = Source(stored, stored.shape, scale=_scale(p, name)), "", NAMES, None
        if name.startswith("blk."):
            _, index, name = name.split(".", 2)
            if int(index) >= len(decoder.layers):  # a block that predicts further tokens
                continue
            prefix, names, mixer = f"model.layers.{index}.", LAYER_NAMES, decoder.layers[int(index)].mixer
        stem = name if name in names else name.rpartition(".")[0]
        if stem != "rope_freqs":
            target = prefix + name.replace(stem, names.get(stem, stem), 1)
            yield target, _undone(source, stem, mixer, p.keys.architecture)


def _scale(p: Parameters, name: str) -> float | None:
    scale = f"{name.removesuffix('.weight')}.scale"
    return p.values(scale, 1).item() if p.has(scale) else None


def _undone(source: Source, stem: str, mixer: object, architecture: str) -> Source:
    if architecture == "qwen35" and stem.endswith("_norm") and stem != "ssm_norm":
        return replace(source, convert=lambda weight: weight - 1)
    if isinstance(mixer, SelfAttention) and mixer.adjacent_pairs and stem in ("attn_q", "attn_k"):
        # transformers turns the two halves of a head, and the file adjacent pairs.
        return replace(source, rows=_transposed(source.shape[0], mixer.size // 2, 2, 1))
    if not isinstance(mixer, GatedDeltaNet):
        return source
    # In the file, value heads cycle through the key heads; in transformers, those of a key head lie together.
    key_width, _, value_width = mixer.widths
    key_heads, group = key_width // mixer.size, value_width // key_width
    heads = _transposed(key_heads * group, group, key_heads, 1)
    channels = _transposed(value_width, group, key_heads, mixer.size)
    match stem:
        case "attn_qkv" | "ssm_conv1d":
            return replace(source, rows=np.concatenate([np.arange(2 * key_width), 2 * key_width + channels]))
        case "attn_gate":
            return replace(source, rows=channels)
        case "ssm_alpha" | "ssm_beta" | "ssm_dt.bias":
            return replace(source, rows=heads)
        case "ssm_a":
            return replace(source, rows=heads, convert=lambda rate: np.log(-rate))
        case "ssm_out":
            return replace(source, columns=channels)
    return source


def _transposed(size: int, rows: int, columns: int, run: int) -> Array:
    """The order of `size` indices that transposes each (rows, columns) grid of runs."""
    return np.arange(size).reshape(-1, rows, columns, run).swapaxes(1, 2).ravel()
