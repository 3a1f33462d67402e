"""Prompts from files and pipes."""

import io
import os
import sys
from contextlib import nullcontext

from bitlane.errors import BitlaneError
from bitlane.files.gguf_file import local_path

STDIN = "-"
MAX_BYTES = 16 * 2**20


def read_text(path_or_stdin: str | os.PathLike[str] = STDIN) -> str:
    """A UTF-8 file, or standard input for "-", without its BOM and with "\\n" for every line ending."""
    piped = os.fspath(path_or_stdin) == STDIN
    name = "standard input" if piped else path_or_stdin
    try:
        with nullcontext(sys.stdin.buffer) if piped else local_path(path_or_stdin).open("rb") as file:
            data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise BitlaneError(f"cannot read {name}: {error.strerror}; check the path") from error
    if len(data) > MAX_BYTES:
        raise BitlaneError(f"{name} is longer than the limit of {MAX_BYTES >> 20} MiB; give a shorter text")
    try:
        text = io.TextIOWrapper(io.BytesIO(data), encoding="utf-8-sig").read()
    except UnicodeDecodeError as error:
        line = error.object.count(b"\n", 0, error.start) + 1
        raise BitlaneError(f"line {line} of {name} is not UTF-8; save it as UTF-8") from error
    if "\0" in text:  # UTF-16 without a BOM would pass for UTF-8
        raise BitlaneError(f"{name} is not UTF-8 text, as it has a NUL; save it as UTF-8")
    return text
