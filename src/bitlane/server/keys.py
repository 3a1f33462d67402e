"""API keys from flags, a file or the environment."""

import os
from collections.abc import Sequence

from bitlane.errors import BitlaneError
from bitlane.text.prompts import read_text

KEY_VARIABLES = ("BITLANE_API_KEY", "LLAMA_API_KEY")  # a server that had a key must not lose it with its name


def read_keys(given: Sequence[str] | None = None, file: str | None = None) -> list[str]:
    """As in llama-server, commas part keys. An empty one, as from an unset variable, must not open the server."""
    if given is None and file is None:
        given = [os.environ[name] for name in KEY_VARIABLES if name in os.environ][:1]
    keys = [key.strip() for text in given or () for key in text.split(",")]
    if file is not None:
        keys += [line.strip() for line in read_text(file).splitlines() if line.strip() and line[0] != "#"] or [""]
    if not all(key and key.isascii() and key.isprintable() for key in keys):
        raise BitlaneError("an API key is empty, or not printable ASCII; give another, or none")
    return keys
