"""From what a user calls a model, a path or `owner/repo[:QUANT]`, to a GGUF file on this machine."""

import os
import re
from pathlib import Path

from bitlane.cache import cache_folder
from bitlane.errors import BitlaneError
from bitlane.files.convert import FILE_TYPES, convert, fetch_checkpoint
from bitlane.files.gguf_file import local_path, shard_names
from bitlane.files.repository import REPOSITORY_ID, Repository, open_repository

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CONVERSION = "Q8_0"

# Projectors, importance matrices and next-token-prediction heads, published beside the models.
_COMPANION = re.compile(r"mmproj|(^|/)(imatrix|mtp-)[^/]*$|\.imatrix\.gguf$", re.IGNORECASE)


def resolve_model(path_or_hub_id: str | os.PathLike[str] | None) -> Path:
    """The model's file, or its first shard, downloaded and converted if need be. A local file wins."""
    if path_or_hub_id is None:
        path_or_hub_id = DEFAULT_MODEL
    path = local_path(path_or_hub_id)
    if isinstance(path_or_hub_id, str):
        id, _, quant = path_or_hub_id.partition(":")
        if REPOSITORY_ID.fullmatch(id) and not os.path.isfile(path):  # noqa: PTH113, as it never raises
            return _from_hub(id, quant)
    return path


def _from_hub(id: str, quant: str) -> Path:
    type = quant.upper() or DEFAULT_CONVERSION
    converted = cache_folder() / "models" / f"{id.replace('/', '--')}-{type}.gguf"
    if type in FILE_TYPES and converted.is_file():
        return converted
    repository = open_repository(id)
    if any(name.endswith(".gguf") for name in repository.files):
        return repository.fetch(shard_names(_choose(repository, quant)))
    if type not in FILE_TYPES:
        raise BitlaneError(
            f"{repository} has no GGUF files; "
            + repository.remedy(f"ask for a type that Bitlane converts to: {', '.join(FILE_TYPES)}")
        )
    convert(fetch_checkpoint(repository), converted, type)
    return converted


def _choose(repository: Repository, quant: str) -> str:
    """The one model that `quant` picks: by its file name, or by a whole word of that, in any case."""
    files = [name for name in repository.files if name.endswith(".gguf")]
    if quant in files:
        return quant
    models = sorted({shard_names(name)[0] for name in files if not _COMPANION.search(name)})
    # Q4_K must not pick Q4_K_M, nor F16 pick BF16.
    word = re.compile(rf"(?<![a-z0-9]){re.escape(quant)}(?!\w)", re.IGNORECASE)
    matches = [name for name in models if not quant or word.search(name)]
    if len(matches) == 1:
        return matches[0]
    cause = f"{len(matches) or 'no'} models" + (f" that match {quant!r}" if quant else "")
    choices = ", ".join(matches or models or files)
    remedy = repository.remedy(f"give {repository.id}:QUANT or {repository.id}:FILE for one of: {choices}")
    raise BitlaneError(f"{repository} has {cause}; {remedy}")
