"""One model, as several writers lay it out. The architectures know only the plain layout, which is made here.

A stacked projection is cut into views of its rows, so no weight is copied. The fusion pass joins products of one
input in any case, so a stacked file runs exactly as the plain one does.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from bitlane.files.gguf_file import GgufFile, StoredTensor
from bitlane.models.keys import Keys, find_tensor, unusable

# Tensors that leave the logits of text as they are.
_NO_PART_OF_THE_MODEL = re.compile(
    r"""
      (v|a|mm|resampler|(model\.)?(visual|vision_\w+|audio_\w+|multi_modal_projector))\..*  # other modalities
    | mtp\..*                 # Ollama's prediction block
    | (cls|dense_[23])\..*    # heads for ranking and for embeddings
    | .*\.input_scale         # for activations of 4 or 8 bits
    | blk\.\d+\.attn_rot_embd(\.weight)?  # rope's frequencies, which follow from the keys
    """,
    re.VERBOSE,
)

# By architecture, Ollama's names and the plain ones. Gemma 4 calls a norm's weights a scale, which is one number.
_RENAMED = {
    "qwen35": {r"(blk\.\d+\.ssm_dt)": r"\1.bias"},
    "qwen35moe": {r"(blk\.\d+\.ssm_dt)": r"\1.bias"},
    "lfm2": {r"output_norm\.weight": "token_embd_norm.weight"},
    "lfm2moe": {r"output_norm\.weight": "token_embd_norm.weight"},
    "gemma4": {r"(blk\.\d+\.ffn_gate_inp)\.scale": r"\1_norm.weight"},
}


def plain_layout(file: GgufFile) -> GgufFile:
    """The file's language model, with plain names and keys and each projection by itself."""
    stored = {name: tensor for name, tensor in file.stored.items() if not _NO_PART_OF_THE_MODEL.fullmatch(name)}
    plain = replace(file, metadata=file.metadata | _implied_keys(Keys(file)), stored=stored)
    for pattern, template in _RENAMED.get(Keys(file).architecture, {}).items():
        for match in filter(None, map(re.compile(pattern).fullmatch, list(stored))):
            _exchange(stored, match[0], [replace(stored[match[0]], name=match.expand(template))])
    for match in filter(None, map(_STACKED.fullmatch, list(stored))):
        keys, whole = Keys(plain, int(match["layer"])), match["whole"]
        if parts := _PARTS[whole](keys, keys.rows(f"{whole}.weight")):
            for suffix in ("weight", "bias", "scale"):
                if keys.has(name := f"{whole}.{suffix}"):
                    _exchange(stored, keys.prefix + name, list(_cut(keys, name, parts)))
    for name in filter(_BY_GROUP.fullmatch, list(stored)):
        _exchange_for_groups(stored, name)
    return plain


def plain_adapter(adapter: GgufFile, plain: GgufFile) -> GgufFile:
    """The parts of a stacked projection share its A, and each has its rows of B."""
    stored = dict(adapter.stored)
    for name, b in adapter.stored.items():
        match, a = _STACKED.fullmatch(name.removesuffix(".lora_b")), adapter.stored.get(f"{name[:-1]}a")
        if not (match and a and len(b.shape) == 2 and f"blk.{match['layer']}.attn_norm.weight" in plain.stored):
            continue
        keys, start = Keys(plain, int(match["layer"])), 0
        parts = _PARTS[match["whole"]](keys, b.shape[0])
        if parts and min(parts.values()) > 0:
            del stored[a.name], stored[name]
            for part, rows in parts.items():
                for half, tensor in (("a", a), ("b", b.rows(start, start + rows))):
                    new = f"{keys.prefix}{part}.weight.lora_{half}"
                    stored[new] = replace(tensor, name=new)
                start += rows
    return replace(adapter, stored=stored)


def _implied_keys(keys: Keys) -> dict[str, Any]:
    """Ollama marks a recurrent layer by giving it no key heads."""
    key_heads, marks = keys.value("attention.head_count_kv", 1), f"{keys.architecture}.attention.recurrent_layers"
    if isinstance(key_heads, list) and 0 in key_heads and marks not in keys.file.metadata:
        return {marks: [heads == 0 for heads in key_heads]}
    return {}


def _exchange(stored: dict[str, StoredTensor], old: str, new: list[StoredTensor]) -> None:
    """In a file that has both forms, the old one stays, and is refused as unread."""
    if not any(tensor.name in stored for tensor in new):
        del stored[old]
        stored |= {tensor.name: tensor for tensor in new}


def _exchange_for_groups(stored: dict[str, StoredTensor], name: str) -> None:
    """Zamba stacks a matrix for each group of its channels."""
    if len((whole := stored[name]).shape) == 3 and whole.shape[0] > 1 and all(whole.shape):
        groups = range(whole.shape[0])
        _exchange(
            stored, name, [replace(whole.rows(n, n + 1), name=name.replace(".weight", f".{n}.weight")) for n in groups]
        )


def _cut(keys: Keys, name: str, parts: dict[str, int]) -> Iterator[StoredTensor]:
    whole, suffix, start = find_tensor(keys.file, keys.prefix + name), name.rpartition(".")[2], 0
    is_shared = suffix == "scale" and whole.shape == (1,)
    is_cut = whole.shape[0] == sum(parts.values()) and (len(whole.shape) > 1 or whole.type in ("F32", "F16", "BF16"))
    if min(parts.values()) < 1 or not (is_shared or is_cut):
        raise unusable(keys.file, f"the tensor {whole.name} has shape {whole.shape}, too few or too many rows")
    for part, rows in parts.items():
        yield replace(whole if is_shared else whole.rows(start, start + rows), name=f"{keys.prefix}{part}.{suffix}")
        start += rows


def _attention_parts(keys: Keys, rows: int) -> dict[str, int]:
    if not keys.has("attn_output.weight"):  # a delta net, whose attn_qkv is plain
        return {}
    heads = keys.count("attention.head_count")
    key_rows = keys.columns("attn_output.weight") // heads * keys.count("attention.head_count_kv", heads)
    return {"attn_q": rows - 2 * key_rows, "attn_k": key_rows, "attn_v": key_rows}


def _delta_net_parts(keys: Keys, rows: int) -> dict[str, int]:
    gate_rows = keys.columns("ssm_out.weight")
    return {"attn_qkv": rows - gate_rows, "attn_gate": gate_rows}


# For each stacked projection, the rows of its parts, in order.
_PARTS: dict[str, Callable[[Keys, int], dict[str, int]]] = {
    "attn_qkv": _attention_parts,
    "attn_qkv_gate": _delta_net_parts,
    "ssm_beta_alpha": lambda _, rows: {"ssm_beta": rows // 2, "ssm_alpha": rows // 2},
    "ffn_gate_up": lambda _, rows: {"ffn_gate": rows // 2, "ffn_up": rows // 2},
}
_BY_GROUP = re.compile(r"blk\.\d+\.ssm_(x|dt)\.weight")
_STACKED = re.compile(rf"blk\.(?P<layer>0|[1-9]\d{{0,8}})\.(?P<whole>{'|'.join(_PARTS)})\.weight")
