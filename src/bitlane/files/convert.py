"""Convert a llama-architecture checkpoint in safetensors to GGUF, one tensor at a time."""

import json
import math
import os
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, NamedTuple

import gguf
import ml_dtypes  # noqa: F401, as it teaches NumPy the bfloat16 that safetensors asks for
import numpy as np
from gguf import GGMLQuantizationType as QType
from numpy.typing import NDArray
from safetensors import safe_open

from bitlane.cache import replacing
from bitlane.errors import BitlaneError
from bitlane.files.checkpoint import cannot_convert, reading
from bitlane.files.convert_vocabulary import OPTIONAL_FILES, add_tokenizer
from bitlane.files.gguf_file import local_path
from bitlane.files.repository import REPOSITORY_ID, Repository, open_repository
from bitlane.progress import track

FILE_TYPES = {
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "Q4_0": gguf.LlamaFileType.MOSTLY_Q4_0,
}
SINGLE_FILE, SHARD_INDEX = "model.safetensors", "model.safetensors.index.json"
EMBEDDING, HEAD = "model.embed_tokens.weight", "lm_head.weight"
LLAMA3_SCALING = ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings")


@dataclass(frozen=True)
class Config:
    """What conversion needs of config.json."""

    layers: int
    width: int
    feed_forward: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    context: int
    norm_epsilon: float
    tied: bool
    rope_base: float
    llama3_scaling: tuple[float, ...]  # the values of LLAMA3_SCALING, or empty


@dataclass(frozen=True)
class Weight:
    name: str
    source: str  # its name in the checkpoint
    shape: tuple[int, ...]
    rotated_heads: int = 0


class Stored(NamedTuple):
    """A tensor of the checkpoint."""

    path: Path
    shape: tuple[int, ...]
    dtype: str


def convert(
    hub_id_or_folder: str | os.PathLike[str], out: str | os.PathLike[str], type: str = "Q8_0", *, force: bool = False
) -> None:
    """Write the checkpoint as the GGUF file `out`, which appears whole or not at all. Only `force` overwrites."""
    if type.upper() not in FILE_TYPES:
        raise BitlaneError(f"cannot convert to {type!r}; choose one of {', '.join(FILE_TYPES)}")
    out = local_path(out)
    if out.suffix != ".gguf" or out.is_dir():
        raise BitlaneError(f"{out} is not the name of a GGUF file; give an output that ends in .gguf")

    def protect_output() -> None:
        if os.path.lexists(out) and not force:
            raise BitlaneError(f"{out} exists; give another name, or --force to overwrite it")

    protect_output()
    try:
        with replacing(out) as partial:
            partial.touch()  # an output that cannot be written fails before the download
            _write(_find_checkpoint(hub_id_or_folder), partial, type.upper())
            protect_output()  # it may have appeared meanwhile
    except OSError as error:
        raise BitlaneError(
            f"cannot write {out}: {error.strerror or error}; check the folder and the free disk space"
        ) from error


def fetch_checkpoint(repository: Repository) -> Path:
    """Download what conversion reads, the weights last, and return the folder."""
    folder = repository.fetch(["config.json"]).parent
    _read_config(folder)
    optional = (name for name in repository.files if name == SHARD_INDEX or OPTIONAL_FILES.fullmatch(name))
    repository.fetch(["tokenizer.json", *optional])
    repository.fetch(_weight_files(folder))
    return folder


def _find_checkpoint(hub_id_or_folder: str | os.PathLike[str]) -> Path:
    folder = local_path(hub_id_or_folder)
    if folder.is_dir():
        return folder
    if isinstance(hub_id_or_folder, str) and REPOSITORY_ID.fullmatch(hub_id_or_folder) and not folder.exists():
        return fetch_checkpoint(open_repository(hub_id_or_folder))
    raise BitlaneError(f"{folder} is not a folder; give the one that holds config.json, or owner/repo")


def _write(folder: Path, out: Path, type: str) -> None:
    config, found = _read_config(folder), _find_tensors(folder)
    weights = list(_weights(config, found))
    _check_tensors(weights, found, folder)
    writer = gguf.GGUFWriter(out, "llama")
    try:
        _add_metadata(writer, config, type)
        add_tokenizer(writer, folder, config.vocabulary)
        for weight in weights:
            stored_as = _stored_type(weight, type)
            size = math.prod(gguf.quant_shape_to_byte_shape(weight.shape, stored_as))
            writer.add_tensor_info(weight.name, weight.shape, np.dtype(np.float32), size, stored_as)
        if (factors := _rope_factors(config)) is not None:
            writer.add_tensor_info("rope_freqs.weight", factors.shape, factors.dtype, factors.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for weight in track(weights, f"Converting to {type}"):
            writer.write_tensor_data(_encoded(weight, found, _stored_type(weight, type)))
        if factors is not None:
            writer.write_tensor_data(factors)
    finally:
        writer.close()


def _read_config(folder: Path) -> Config:
    with reading(folder / "config.json") as path:
        raw = json.loads(path.read_bytes())
        # transformers 5 moved the base and the scaling into rope_parameters.
        rope = {"rope_theta": raw.get("rope_theta", 10000.0)}
        rope |= raw.get("rope_parameters") or raw.get("rope_scaling") or {}
        rope.setdefault("rope_type", rope.get("type", "default"))
        for key, value, supported in (
            ("model_type", raw["model_type"], ["llama"]),
            ("hidden_act", raw.get("hidden_act", "silu"), ["silu"]),
            ("rope_type", rope["rope_type"], ["default", "llama3"]),
            ("partial_rotary_factor", (rope | raw).get("partial_rotary_factor") or 1, [1]),
        ):
            if value not in supported:
                raise cannot_convert(f"a model whose {key} is {value!r}, only {' or '.join(map(str, supported))}")
        width, heads = int(raw["hidden_size"]), int(raw["num_attention_heads"])
        config = Config(
            layers=int(raw["num_hidden_layers"]),
            width=width,
            feed_forward=int(raw["intermediate_size"]),
            heads=heads,
            kv_heads=int(raw.get("num_key_value_heads") or heads),
            head_size=int(raw.get("head_dim") or width // heads),
            vocabulary=int(raw["vocab_size"]),
            context=int(raw.get("max_position_embeddings", 2048)),
            norm_epsilon=float(raw.get("rms_norm_eps", 1e-6)),
            tied=bool(raw.get("tie_word_embeddings")),
            rope_base=float(rope["rope_theta"]),
            llama3_scaling=tuple(float(rope[key]) for key in LLAMA3_SCALING if rope["rope_type"] == "llama3"),
        )
        for key, value in asdict(config).items():
            if key != "tied" and not all(0 < number < 2**32 for number in np.ravel(value)):
                raise ValueError(f"the model's {key.replace('_', ' ')} is {value}")
        return config


def _add_metadata(writer: gguf.GGUFWriter, config: Config, type: str) -> None:
    writer.add_type("model")
    writer.add_file_type(FILE_TYPES[type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    writer.add_block_count(config.layers)
    writer.add_context_length(config.context)
    writer.add_embedding_length(config.width)
    writer.add_feed_forward_length(config.feed_forward)
    writer.add_head_count(config.heads)
    writer.add_head_count_kv(config.kv_heads)
    writer.add_key_length(config.head_size)
    writer.add_value_length(config.head_size)
    writer.add_layer_norm_rms_eps(config.norm_epsilon)
    writer.add_rope_dimension_count(config.head_size)
    writer.add_rope_freq_base(config.rope_base)
    writer.add_vocab_size(config.vocabulary)


def _rope_factors(config: Config) -> NDArray[np.float32] | None:
    """What Llama 3 divides each frequency by: 1 for fast ones, `factor` for slow ones, a blend between."""
    if not config.llama3_scaling:
        return None
    factor, slow_turns, fast_turns, trained_context = config.llama3_scaling
    frequencies = config.rope_base ** -(np.arange(0, config.head_size, 2) / config.head_size)
    turns = trained_context * frequencies / (2 * math.pi)
    factors: NDArray[np.float64] = 1 / np.interp(turns, [slow_turns, fast_turns], [1 / factor, 1])
    return factors.astype(np.float32)


def _weights(config: Config, found: dict[str, Stored]) -> Iterator[Weight]:
    width, hidden = config.width, config.feed_forward
    queries, keys = config.heads * config.head_size, config.kv_heads * config.head_size
    # Of a tied pair, either name may have been kept. Where both were and they differ, transformers unties them.
    embedding = HEAD if config.tied and EMBEDDING not in found and HEAD in found else EMBEDDING
    yield Weight("token_embd.weight", embedding, (config.vocabulary, width))
    for layer in range(config.layers):
        for name, source, shape, rotated_heads in (
            ("attn_norm", "input_layernorm", (width,), 0),
            ("attn_q", "self_attn.q_proj", (queries, width), config.heads),
            ("attn_k", "self_attn.k_proj", (keys, width), config.kv_heads),
            ("attn_v", "self_attn.v_proj", (keys, width), 0),
            ("attn_output", "self_attn.o_proj", (width, queries), 0),
            ("ffn_norm", "post_attention_layernorm", (width,), 0),
            ("ffn_gate", "mlp.gate_proj", (hidden, width), 0),
            ("ffn_up", "mlp.up_proj", (hidden, width), 0),
            ("ffn_down", "mlp.down_proj", (width, hidden), 0),
        ):
            yield Weight(f"blk.{layer}.{name}.weight", f"model.layers.{layer}.{source}.weight", shape, rotated_heads)
    yield Weight("output_norm.weight", "model.norm.weight", (width,))
    if not config.tied or (HEAD in found and not np.array_equal(_load(HEAD, found), _load(embedding, found))):
        yield Weight("output.weight", HEAD, (config.vocabulary, width))


def _stored_type(weight: Weight, type: str) -> QType:
    if len(weight.shape) == 1:
        return QType.F32
    if weight.shape[-1] % gguf.GGML_QUANT_SIZES[QType[type]][0]:
        return QType.F16
    if type == "Q4_0" and not weight.name.startswith("blk."):  # four bits hurt most at the two ends
        return QType.Q8_0
    return QType[type]


def _weight_files(folder: Path) -> list[str]:
    if not (folder / SHARD_INDEX).exists():
        return [SINGLE_FILE]
    with reading(folder / SHARD_INDEX) as path:
        return sorted(set(json.loads(path.read_bytes())["weight_map"].values()))


def _find_tensors(folder: Path) -> dict[str, Stored]:
    found = {}
    for name in _weight_files(folder):
        with reading(folder / name) as path, safe_open(path, "numpy") as file:
            for source in file.keys():  # noqa: SIM118, as this is no dict
                tensor = file.get_slice(source)
                found[source] = Stored(path, tuple(tensor.get_shape()), tensor.get_dtype())
    return found


def _check_tensors(weights: list[Weight], found: dict[str, Stored], folder: Path) -> None:
    """All are there, in floats and in the right shape, and none is left over."""
    for weight in weights:
        if weight.source not in found:
            raise BitlaneError(f"{folder} lacks the tensor {weight.source}; get the unquantized checkpoint")
        path, shape, dtype = found[weight.source]
        if shape != weight.shape or dtype not in ("F32", "F16", "BF16"):
            raise BitlaneError(
                f"{weight.source} in {path} is {dtype} {shape}, but config.json means floats of shape "
                f"{weight.shape}; get the unquantized checkpoint"
            )
    for source in sorted(found.keys() - {HEAD, *(weight.source for weight in weights)}):
        if not source.endswith("rotary_emb.inv_freq"):  # which follows from config.json
            raise cannot_convert(f"a model with {'biases' if source.endswith('.bias') else 'other tensors'} ({source})")


def _load(source: str, found: dict[str, Stored]) -> NDArray[Any]:
    # The file is opened for each tensor so that its pages do not pile up in the process.
    with reading(found[source].path) as path, safe_open(path, "numpy") as file:
        values: NDArray[Any] = file.get_tensor(source)
    return values


def _encoded(weight: Weight, found: dict[str, Stored], type: QType) -> NDArray[Any]:
    values = _load(weight.source, found)
    if not np.isfinite(values).all():
        raise BitlaneError(f"{weight.source} holds NaN or infinity; get an undamaged checkpoint")
    if weight.rotated_heads:  # transformers rotates the halves of a head, and GGUF's llama adjacent pairs
        values = values.reshape(weight.rotated_heads, 2, -1, weight.shape[-1]).swapaxes(1, 2).reshape(weight.shape)
    with np.errstate(all="ignore"):
        encoded: NDArray[Any] = gguf.quantize(values, type)
    # A block starts with its scale.
    floats = encoded.reshape(-1, gguf.GGML_QUANT_SIZES[type][1]).view("f2")[:, 0] if encoded.dtype == "u1" else encoded
    if not np.isfinite(floats).all():
        raise BitlaneError(
            f"{weight.source} reaches {float(np.abs(values).max()):.3g}, which is past the range of {type.name}; "
            + (
                "use a GGUF file in BF16 instead"
                if type is QType.Q8_0
                else "convert to Q8_0, whose range is the widest"
            )
        )
    return encoded
