"""Reading the files of a transformers checkpoint."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from safetensors import SafetensorError

from bitlane.errors import BitlaneError


@contextmanager
def reading(path: Path) -> Iterator[Path]:
    """Blame this file if it is absent, cannot be parsed or holds the wrong things."""
    try:
        yield path
    except (OSError, ValueError, LookupError, TypeError, AttributeError, ArithmeticError, SafetensorError) as error:
        cause = f"it lacks {error}" if isinstance(error, KeyError) else getattr(error, "strerror", None) or error
        raise BitlaneError(f"cannot read {path}: {cause}; download the checkpoint again") from error


def optional_json(path: Path) -> dict[str, Any]:
    """Without its nulls, and empty if there is no such file."""
    with reading(path):
        document = json.loads(path.read_bytes()) if path.exists() else {}
        return {key: value for key, value in document.items() if value is not None}


def cannot_convert(what: str) -> BitlaneError:
    return BitlaneError(f"cannot convert {what}; use a GGUF file of the model instead")
