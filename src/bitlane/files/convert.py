"""Convert a checkpoint in safetensors to GGUF, one tensor at a time."""

import json
import math
import os
import re
from collections.abc import Iterator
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
from bitlane.files import convert_llama, convert_zamba
from bitlane.files.checkpoint import Recipe, Weight, cannot_convert, optional_json, reading, require_setting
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
SAMPLING_KEYS = {"temperature": "temp", "top_p": "top_p", "min_p": "min_p", "repetition_penalty": "penalty_repeat"}
RECIPES = {"llama": convert_llama.recipe, "zamba": convert_zamba.recipe}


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
    repository.fetch([SINGLE_FILE] if SINGLE_FILE in repository.files else _weight_files(folder))
    return folder


def _find_checkpoint(hub_id_or_folder: str | os.PathLike[str]) -> Path:
    folder = local_path(hub_id_or_folder)
    if folder.is_dir():
        return folder
    if isinstance(hub_id_or_folder, str) and REPOSITORY_ID.fullmatch(hub_id_or_folder) and not folder.exists():
        return fetch_checkpoint(open_repository(hub_id_or_folder))
    raise BitlaneError(f"{folder} is not a folder; give the one that holds config.json, or owner/repo")


def _write(folder: Path, out: Path, type: str) -> None:
    recipe, found = _read_config(folder), _find_tensors(folder)
    weights = list(_weights(recipe, found))
    _check_tensors(weights, found, folder, recipe.redundant)
    writer = gguf.GGUFWriter(out, recipe.architecture)
    try:
        _add_metadata(writer, recipe, type)
        add_tokenizer(writer, folder, recipe.vocabulary)
        _add_sampling(writer, folder / "generation_config.json")
        for weight in weights:
            stored_as = _stored_type(weight, type)
            size = math.prod(gguf.quant_shape_to_byte_shape(weight.written_shape, stored_as))
            writer.add_tensor_info(weight.name, weight.written_shape, np.dtype(np.float32), size, stored_as)
        for name, values in recipe.computed.items():
            writer.add_tensor_info(name, values.shape, values.dtype, values.nbytes)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for weight in track(weights, f"Converting to {type}"):
            writer.write_tensor_data(_encoded(weight, found, _stored_type(weight, type)))
        for values in recipe.computed.values():
            writer.write_tensor_data(values)
    finally:
        writer.close()


def _read_config(folder: Path) -> Recipe:
    with reading(folder / "config.json") as path:
        raw = json.loads(path.read_bytes())
        require_setting("model_type", raw["model_type"], *RECIPES)
        return RECIPES[raw["model_type"]](raw)


def _add_metadata(writer: gguf.GGUFWriter, recipe: Recipe, type: str) -> None:
    writer.add_type("model")
    writer.add_file_type(FILE_TYPES[type])
    writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
    for key, value in (recipe.keys | {"vocab_size": recipe.vocabulary}).items():
        kind = gguf.GGUFValueType.UINT32 if isinstance(value, int) else gguf.GGUFValueType.get_type(value)
        writer.add_key_value(f"{recipe.architecture}.{key}", value, kind)


def _add_sampling(writer: gguf.GGUFWriter, path: Path) -> None:
    config = optional_json(path)
    with reading(path):
        for theirs, ours in SAMPLING_KEYS.items():
            if theirs in config:
                writer.add_float32(f"general.sampling.{ours}", np.float32(config[theirs]).item())
        if "top_k" in config:
            writer.add_int32("general.sampling.top_k", np.int32(config["top_k"]).item())
        writer.add_array("tokenizer.ggml.suppress_tokens", np.array(config.get("suppress_tokens", []), "i4").tolist())


def _weights(recipe: Recipe, found: dict[str, Stored]) -> Iterator[Weight]:
    # Of a tied pair, either name may have been kept. Where both were and they differ, transformers unties them.
    embedding = HEAD if recipe.tied and EMBEDDING not in found and HEAD in found else EMBEDDING
    yield Weight("token_embd.weight", embedding, (recipe.vocabulary, recipe.width))
    yield from recipe.weights(found)
    if not recipe.tied or (HEAD in found and not np.array_equal(_load(HEAD, found), _load(embedding, found))):
        yield Weight("output.weight", HEAD, (recipe.vocabulary, recipe.width))


def _stored_type(weight: Weight, type: str) -> QType:
    if len(weight.shape) == 1 or weight.exact_shape:
        return QType.F32
    if weight.shape[-1] % gguf.GGML_QUANT_SIZES[QType[type]][0]:
        return QType.F16
    if type == "Q4_0" and not weight.name.startswith("blk."):  # four bits hurt most at the two ends
        return QType.Q8_0
    return QType[type]


def _weight_files(folder: Path) -> list[str]:
    """As in transformers, the single file wins over an index, which an earlier save may have left."""
    if (folder / SINGLE_FILE).exists() or not (folder / SHARD_INDEX).exists():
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


def _check_tensors(weights: list[Weight], found: dict[str, Stored], folder: Path, redundant: str) -> None:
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
        if not re.search(redundant, source):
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
    with np.errstate(all="ignore"):
        values = weight.arrange(values).reshape(weight.written_shape)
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
