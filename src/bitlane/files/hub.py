"""From what a user calls a model, a path or `owner/repo[:QUANT]`, to a GGUF file on this machine."""

import logging
import os
import re
from pathlib import Path

from bitlane.cache import cache_folder
from bitlane.errors import BitlaneError
from bitlane.files.convert import FILE_TYPES, convert, fetch_checkpoint
from bitlane.files.gguf_file import local_path, shard_names
from bitlane.files.repository import REPOSITORY_ID, Repository, open_repository

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
DEFAULT_CONVERSION, DEFAULT_QUANT = "Q8_0", "Q4_K_M"

# What is published beside the models: projectors and importance matrices, and drafters.
_COMPANION = re.compile(r"mmproj|(^|/)imatrix[^/]*$|\.imatrix\.gguf$", re.IGNORECASE)
_DRAFTER = re.compile(r"(^|/)mtp[-_./]|(?<![a-z])(dflash|dspark|eagle-?3|draft(er)?s?)(?![a-z])", re.IGNORECASE)
# A model may have these in its name too, as when it holds its prediction block, so such a file is only chosen last.
_DOUBTFUL = re.compile(r"(?<![a-z])(mtp|assistant|lora|adapter|imatrix)(?![a-z])", re.IGNORECASE)

log = logging.getLogger("bitlane")


def resolve_model(path_or_hub_id: str | os.PathLike[str] | None, *, drafter: bool = False) -> Path:
    """The model's file, or its first shard, downloaded and converted if need be. A local file wins."""
    if path_or_hub_id is None:
        path_or_hub_id = DEFAULT_MODEL
    path = local_path(path_or_hub_id)
    if isinstance(path_or_hub_id, str):
        id, _, quant = path_or_hub_id.partition(":")
        if REPOSITORY_ID.fullmatch(id) and not os.path.isfile(path):  # noqa: PTH113, as it never raises
            return _from_hub(id, quant, drafter)
    return path


def _from_hub(id: str, quant: str, drafter: bool) -> Path:
    type = quant.upper() or DEFAULT_CONVERSION
    conversions = sorted(_conversions(id, type), key=lambda path: path.stat().st_mtime)
    try:
        return _current(id, quant, type, drafter)
    except BitlaneError as error:
        if not conversions:
            raise
        log.warning(f"using an earlier conversion of {id}, which may be out of date: {error}")
        return conversions[-1]


def _conversions(id: str, type: str) -> list[Path]:
    """Each lies in the folder of its revision, or, if that is not known, beside those."""
    return [path for path in (cache_folder() / "models").rglob("*.gguf") if path.name == _file_name(id, type)]


def _file_name(id: str, type: str) -> str:
    return f"{id.replace('/', '--')}-{type}.gguf"


def _current(id: str, quant: str, type: str, drafter: bool) -> Path:
    repository = open_repository(id)
    if any(name.endswith(".gguf") for name in repository.files):
        return repository.fetch(shard_names(_choose(repository, quant, drafter)))
    if type not in FILE_TYPES:
        raise BitlaneError(
            f"{repository} has no GGUF files; "
            + repository.remedy(f"ask for a type that Bitlane converts to: {', '.join(FILE_TYPES)}")
        )
    revision = repository.fetch(["config.json"]).parent.name  # the hub's cache has a folder for each
    converted = cache_folder() / "models" / revision / _file_name(id, type)
    if not converted.is_file():
        outdated = [
            path for path in _conversions(id, type) if path.parent not in (converted.parent, converted.parents[1])
        ]
        convert(fetch_checkpoint(repository), converted, type, force=True)
        for path in outdated:
            path.unlink(missing_ok=True)
    return converted


def _choose(repository: Repository, quant: str, drafter: bool) -> str:
    """The one model that `quant` picks: by its file name, or by a whole word of that, in any case."""
    files = [name for name in repository.files if name.endswith(".gguf")]
    if quant in files:
        return quant
    models = sorted({shard_names(name)[0] for name in files if not _COMPANION.search(name)})
    # In a repository of drafters alone, one of them is meant. Loading it as the model is refused.
    models = [name for name in models if bool(_DRAFTER.search(name)) == drafter] or models
    likeliest = [name for name in models if bool(_DOUBTFUL.search(name)) == drafter]
    matches = _matching(likeliest, quant) or _matching(models, quant)
    if len(matches) == 1:
        return matches[0]
    cause = f"{len(matches) or 'no'} models" + (f" that match {quant!r}" if quant else "")
    choices = ", ".join(matches or models or files)
    remedy = repository.remedy(f"give {repository.id}:QUANT or {repository.id}:FILE for one of: {choices}")
    raise BitlaneError(f"{repository} has {cause}; {remedy}")


def _matching(names: list[str], quant: str) -> list[str]:
    return _with_word(names, quant) if quant else _with_word(names, DEFAULT_QUANT) or names


def _with_word(names: list[str], word: str) -> list[str]:
    """Q4_K must not pick Q4_K_M, nor F16 pick BF16."""
    return [name for name in names if re.search(rf"(?<![a-z0-9]){re.escape(word)}(?!\w)", name, re.IGNORECASE)]
