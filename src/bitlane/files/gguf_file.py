"""A GGUF model, whole or in shards, mapped into memory."""

import mmap
import os
import re
import weakref
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from bitlane.backends import open_device
from bitlane.eager import QTensor
from bitlane.errors import BitlaneError
from bitlane.files.header import parse_header

SHARD_NAME = re.compile(r"(?P<stem>.*)-\d{5}-of-(?P<count>\d{5})\.gguf")
DRAFTER_ARCHITECTURES = ("dflash", "eagle3", "gemma4-assistant")


class MappedFile:
    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._version_mapped = self._version()
        self.pages = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)

    def require_unchanged(self) -> None:
        """A page that was cut off would end the process, and one that was written again is another model's."""
        if self._version() != self._version_mapped:
            raise BitlaneError(f"{self._path} was truncated or changed after it was opened; open it again")

    def _version(self) -> tuple[int, int]:
        status = os.fstat(self._descriptor)
        return status.st_size, status.st_mtime_ns


@dataclass(frozen=True, eq=False)
class StoredTensor:
    """A tensor as the file holds it."""

    name: str
    type: str
    shape: tuple[int, ...]
    _blocks: NDArray[np.uint8] = field(repr=False)
    _file: MappedFile = field(repr=False)
    _start: int = field(repr=False)

    @property
    def blocks(self) -> NDArray[np.uint8]:
        """Read-only. The last axis is a row's bytes."""
        self._file.require_unchanged()
        return self._blocks

    def rows(self, start: int, stop: int) -> Self:
        """A view along the first axis. That of a vector must start and stop at a block."""
        flat, size = self.blocks.reshape(-1), self.blocks.size
        first, last = (size * row // self.shape[0] for row in (start, stop))
        blocks = flat[first:last].reshape(-1, *self.blocks.shape[1:])
        return replace(self, shape=(stop - start, *self.shape[1:]), _blocks=blocks, _start=self._start + first)

    def release(self) -> None:
        """Drop this tensor's pages from the process. `blocks` stays valid: a later read maps them again."""
        if self._blocks.size:
            lead = self._start % mmap.PAGESIZE
            self._file.pages.madvise(mmap.MADV_DONTNEED, self._start - lead, lead + self._blocks.size)


@dataclass(frozen=True, eq=False)
class GgufFile:
    """The metadata and tensors of a model. For a split model, `path` is the first shard."""

    path: Path
    metadata: dict[str, Any] = field(repr=False)
    stored: dict[str, StoredTensor] = field(repr=False)

    @cached_property
    def tensors(self) -> Mapping[str, QTensor]:
        """On the CPU. Each stays in the file until it is first used."""
        cpu = open_device("cpu")
        return {
            name: QTensor(t._blocks, t.type, t.shape, cpu, t._file.require_unchanged) for name, t in self.stored.items()
        }


def read_gguf(path: str | os.PathLike[str]) -> GgufFile:
    """Open a GGUF file, or the split model of which it is any one shard. No weights are read yet."""
    given = _read_one(local_path(path))
    count = given.metadata.get("split.count", 1)
    return given if count in (0, 1) else _join_shards(given, count)


def require_model(file: GgufFile) -> None:
    """Refuse the GGUF files that are published beside models but are not models."""
    kind = file.metadata.get("general.type")
    if kind in ("mmproj", "clip-vision") or file.metadata.get("general.architecture") == "clip":
        what = "a multimodal projector (mmproj)"
    elif kind == "adapter" or file.metadata.get("general.architecture") == "controlvector":
        what = "an adapter"
    elif kind == "imatrix":
        what = "an importance matrix (imatrix)"
    elif is_drafter(file):
        what = "a drafter for speculative decoding"
    elif not file.stored:
        what = "a vocabulary with no weights"
    else:
        return
    raise BitlaneError(f"{file.path} is {what}, not a model; give the model's own .gguf file")


def is_drafter(file: GgufFile) -> bool:
    """A prediction block in a file of its own has its model's architecture, and none of its layers."""
    is_block_alone = any(".nextn." in name for name in file.stored) and not any(
        name.startswith("blk.0.") for name in file.stored
    )
    return is_block_alone or file.metadata.get("general.architecture") in DRAFTER_ARCHITECTURES


def local_path(path: str | os.PathLike[str]) -> Path:
    """The path with a leading ~ expanded. Shells leave that undone in `--model=~/x` and in quotes."""
    if not isinstance(path, str | os.PathLike) or not isinstance(name := os.fspath(path), str):
        raise BitlaneError(f"expected a path, not {type(path).__name__}; give a str or a Path")
    if bad := re.search("[\0\ud800-\udc7f\udd00-\udfff]", name):  # the other surrogates stand for bytes
        raise BitlaneError(f"the path {name!a:.200} has the character {bad[0]!a}, which no path can; check it")
    return Path(os.path.expanduser(path))  # noqa: PTH111, as Path.expanduser refuses a file named ~x.gguf


def shard_names(name: str) -> list[str]:
    """The names of all the files of the model that `name` is a part of."""
    if not (match := SHARD_NAME.fullmatch(name)):
        return [name]
    stem, count = match["stem"], int(match["count"])
    return [f"{stem}-{number:05}-of-{count:05}.gguf" for number in range(1, count + 1)]


def _read_one(path: Path) -> GgufFile:
    file = _map(path)
    header = parse_header(file.pages, path)
    contents = np.frombuffer(file.pages, np.uint8)
    stored = {}
    for record in header.tensors:
        if record.name in stored:
            raise BitlaneError(f"{path} is damaged: tensor {record.name!r} comes twice; download it again")
        start, end = header.data_start + record.offset, header.data_start + record.end
        blocks = contents[start:end].reshape(record.byte_shape)
        stored[record.name] = StoredTensor(record.name, record.type, record.shape, blocks, file, start)
    return GgufFile(path, header.metadata, stored)


def _map(path: Path) -> MappedFile:
    try:
        size = path.stat().st_size
        if not path.is_file():
            what = "a folder" if path.is_dir() else "not a regular file"
            raise BitlaneError(f"{path} is {what}; give the path of a .gguf file")
        if size == 0:
            raise BitlaneError(f"{path} is empty; download it again")
        return MappedFile(path)
    except OSError as error:
        raise BitlaneError(f"cannot read {path}: {error.strerror}; check the path") from error


def _join_shards(given: GgufFile, count: object) -> GgufFile:
    paths = _find_shards(given.path, count)
    shards = [given if path == given.path else _read_one(path) for path in paths]
    for index, shard in enumerate(shards):
        if (shard.metadata.get("split.no"), shard.metadata.get("split.count")) != (index, count):
            raise BitlaneError(f"{shard.path} is not shard {index + 1} of {count}; download it again")
    stored = {name: tensor for shard in shards for name, tensor in shard.stored.items()}
    for shard in shards:
        if (declared := shard.metadata.get("split.tensors.count", len(stored))) != len(stored):
            raise BitlaneError(
                f"the shards of {paths[0]} do not belong together: they hold {len(stored)} tensors, "
                f"not {declared!r:.20}; download them all again"
            )
    return GgufFile(paths[0], shards[0].metadata, stored)


def _find_shards(path: Path, count: object) -> list[Path]:
    """The other shards lie beside the given one or, if that is a link, beside its target."""
    candidates = [[near.parent / name for name in shard_names(near.name)] for near in (path, path.resolve())]
    candidates = [paths for paths in candidates if len(paths) == count]
    if not candidates:
        raise BitlaneError(
            f"{path} is one of {count!r:.20} shards, but was renamed; "
            "restore the names of the form NAME-00001-of-00003.gguf"
        )
    paths = max(candidates, key=lambda paths: sum(map(Path.exists, paths)))
    if missing := [shard for shard in paths if not shard.exists()]:
        raise BitlaneError(f"the shard {missing[0]} is missing; download all {count} shards into the same folder")
    return paths
