"""The header of one GGUF file: its metadata, and where each tensor lies.

A header is the magic, a version, two counts, that many key-value pairs, and that many tensor records.
The tensors' data starts at the next multiple of the alignment. No count is trusted: each is checked
against the bytes that are left, and against a limit that keeps a refusal quick.
"""

import math
import struct
from dataclasses import dataclass
from itertools import pairwise
from mmap import mmap
from pathlib import Path
from typing import Any

from gguf import GGUF_DEFAULT_ALIGNMENT, GGUFValueType

from bitlane.errors import BitlaneError
from bitlane.quants import STORED_BY_NUMBER

MAGIC = b"GGUF"
VERSIONS = (2, 3)

MAX_HEADER_BYTES = 2**28
MAX_ARRAY_ITEMS = 2**21  # in all the metadata; a 262,144-token vocabulary takes about half
MAX_RECORDS = 2**16  # of keys, and of tensors
MAX_DIMENSIONS = 4
MAX_NAME_BYTES = 2**16
MAX_TENSOR_ELEMENTS = 2**48

_STRUCT_CODES: dict[int, str] = {
    GGUFValueType.UINT8: "B",
    GGUFValueType.INT8: "b",
    GGUFValueType.UINT16: "H",
    GGUFValueType.INT16: "h",
    GGUFValueType.UINT32: "I",
    GGUFValueType.INT32: "i",
    GGUFValueType.UINT64: "Q",
    GGUFValueType.INT64: "q",
    GGUFValueType.FLOAT32: "f",
    GGUFValueType.FLOAT64: "d",
    GGUFValueType.BOOL: "?",
}
_STRING_LENGTH = struct.Struct("<Q")

# How the files that people mistake for a GGUF begin, in lower case.
_LOOKALIKES = {
    (b"version https://git-lfs",): "a Git LFS pointer, not the model; run `git lfs pull` to get the weights",
    (b"<!doctype", b"<html"): "an HTML page, not the model; download it again from the raw file's link",
    (b"lmgg", b"fmgg", b"tjgg"): "in the GGML format that came before GGUF; get a GGUF of this model",
}


@dataclass(frozen=True)
class TensorRecord:
    name: str
    type: str
    shape: tuple[int, ...]
    byte_shape: tuple[int, ...]  # the shape with its last axis in bytes
    offset: int  # from the start of the data

    @property
    def end(self) -> int:
        return self.offset + math.prod(self.byte_shape)


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    tensors: list[TensorRecord]
    data_start: int


def parse_header(data: bytes | mmap, path: Path) -> Header:
    """Parse the header of the whole file `data`, and check that the file holds every tensor."""
    return _Parser(data, path).header()


class _Parser:
    def __init__(self, data: bytes | mmap, path: Path) -> None:
        self.data = data
        self.path = path
        self.position = 0
        self.array_items = 0

    def header(self) -> Header:
        self.check_magic()
        self.check_version()
        tensor_count, key_count = self.count("tensors", MAX_RECORDS), self.count("keys", MAX_RECORDS)
        metadata: dict[str, Any] = {}
        for _ in range(key_count):
            key = self.name()
            if key in metadata:
                raise self.damaged(f"the key {key!r} comes twice")
            metadata[key] = self.value()
        tensors = [self.tensor() for _ in range(tensor_count)]

        alignment = metadata.get("general.alignment", GGUF_DEFAULT_ALIGNMENT)
        if not isinstance(alignment, int) or alignment < 1:
            raise self.damaged(f"general.alignment is {alignment!r:.40}")
        data_start = self.position + -self.position % alignment
        self.check_placement(tensors, data_start, alignment)
        return Header(metadata, tensors, data_start)

    def check_magic(self) -> None:
        if not MAGIC.startswith(self.data[: len(MAGIC)]):
            opening = self.data[:256].decode("utf-8-sig", "ignore").lstrip().lower().encode()
            for openings, what in _LOOKALIKES.items():
                if opening.startswith(openings):
                    raise BitlaneError(f"{self.path} is {what}")
            raise BitlaneError(f"{self.path} is not a GGUF file; give a .gguf, or make one with `bitlane convert`")
        self.take(len(MAGIC))

    def check_version(self) -> None:
        raw = self.take(4)
        version = int.from_bytes(raw, "little")
        if int.from_bytes(raw, "big") in VERSIONS:
            raise BitlaneError(f"{self.path} is big-endian; get the little-endian file of this model")
        if version not in VERSIONS:
            raise BitlaneError(f"{self.path} is GGUF version {version}; get a file of version 2 or 3")

    def check_placement(self, tensors: list[TensorRecord], data_start: int, alignment: int) -> None:
        in_order = sorted(tensors, key=lambda tensor: (tensor.offset, tensor.end))
        for tensor in in_order:
            if tensor.offset % alignment:
                raise self.damaged(f"tensor {tensor.name!r} is not aligned to {alignment} bytes")
        for first, second in pairwise(in_order):
            if first.end > second.offset:
                raise self.damaged(f"tensors {first.name!r} and {second.name!r} overlap")
        if in_order and (needed := data_start + in_order[-1].end) > len(self.data):
            raise BitlaneError(
                f"{self.path} is truncated: {needed - len(self.data):,} of its {needed:,} bytes "
                "are missing; download it again"
            )

    def tensor(self) -> TensorRecord:
        name = self.name()
        (rank,) = self.numbers("I")
        if rank > MAX_DIMENSIONS:
            raise self.damaged(f"tensor {name!r} has {rank} dimensions, and the limit is {MAX_DIMENSIONS}")
        shape = self.numbers("Q", rank)[::-1] or (1,)
        (type_id,), (offset,) = self.numbers("I"), self.numbers("Q")
        if type_id not in STORED_BY_NUMBER:
            raise BitlaneError(
                f"{self.path} stores {name!r} in the unknown type {type_id}; get another quantization of this model"
            )
        stored_as = STORED_BY_NUMBER[type_id]
        block_weights, block_bytes = stored_as.block_weights, stored_as.block_bytes
        if shape[-1] % block_weights or math.prod(filter(None, shape)) > MAX_TENSOR_ELEMENTS:
            raise self.damaged(f"tensor {name!r} has the shape {shape}, impossible in {stored_as.name}")
        byte_shape = (*shape[:-1], shape[-1] // block_weights * block_bytes)
        return TensorRecord(name, stored_as.name, shape, byte_shape, offset)

    def value(self) -> Any:
        (kind,) = self.numbers("I")
        return self.array() if kind == GGUFValueType.ARRAY else self.values(kind, 1)[0]

    def array(self) -> list[Any]:
        (kind,) = self.numbers("I")
        length = self.count("array items", MAX_ARRAY_ITEMS, already=self.array_items)
        self.array_items += length
        return self.values(kind, length)

    def values(self, kind: int, count: int) -> list[Any]:
        if kind == GGUFValueType.STRING:
            return self.strings(count)
        if kind == GGUFValueType.ARRAY:
            raise BitlaneError(f"{self.path} has nested arrays in its metadata; get a file without them")
        if kind not in _STRUCT_CODES:
            raise self.damaged(f"a value has the unknown type {kind}")
        return list(self.numbers(_STRUCT_CODES[kind], count))

    def strings(self, count: int) -> list[str]:
        """The hot loop: a large vocabulary is half a million strings."""
        data, position, length_at = self.data, self.position, _STRING_LENGTH.unpack_from
        bound = min(len(data), MAX_HEADER_BYTES)
        strings = []
        for _ in range(count):
            start = position + _STRING_LENGTH.size
            position = start + length_at(data, position)[0] if start <= bound else start
            if position > bound:
                raise self.overrun(position)
            strings.append(data[start:position].decode("utf-8", "replace"))
        self.position = position
        return strings

    def name(self) -> str:
        return self.take(self.count("bytes in a name", MAX_NAME_BYTES)).decode("utf-8", "replace")

    def count(self, what: str, limit: int, already: int = 0) -> int:
        count: int = self.numbers("Q")[0]
        if already + count > limit:
            raise self.damaged(f"it declares {already + count:,} {what}, and the limit is {limit:,}")
        return count

    def numbers(self, code: str, count: int = 1) -> tuple[Any, ...]:
        layout = f"<{count}{code}"
        return struct.unpack(layout, self.take(struct.calcsize(layout)))

    def take(self, size: int) -> bytes:
        start, self.position = self.position, self.position + size
        if self.position > min(len(self.data), MAX_HEADER_BYTES):
            raise self.overrun(self.position)
        return self.data[start : self.position]

    def overrun(self, end: int) -> BitlaneError:
        if end > MAX_HEADER_BYTES:
            return self.damaged(f"its header takes {end:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
        return BitlaneError(
            f"{self.path} is truncated: it ends inside its header, after {len(self.data):,} bytes, "
            "so all the weights are missing; download it again"
        )

    def damaged(self, cause: str) -> BitlaneError:
        return BitlaneError(f"{self.path} is damaged: {cause}; download it again")
