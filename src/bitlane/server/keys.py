"""API keys from flags, a file or the environment."""

import os
from collections.abc import Sequence

from bitlane.errors import BitlaneError
from bitlane.text.prompts import read_text

KEY_VARIABLES = ("BITLANE_API_KEY", "LLAMA_API_KEY")  # a server that had a key must not lose it with its name
FILE_VARIABLE = "LLAMA_ARG_API_KEY_FILE"


def read_keys(given: Sequence[str] | None = None, file: str | None = None) -> list[str]:
    """As in llama-server, commas part keys. An empty one, as from an unset variable, must not open the server."""
    if given is None and file is None:
        given = [os.environ[name] for name in KEY_VARIABLES if name in os.environ][:1]
        file = os.environ.get(FILE_VARIABLE)
    keys = [key.strip() for text in given or () for key in text.split(",")]
    if file is not None:
        keys += [line for line in map(str.strip, read_text(file).splitlines()) if line and line[0] != "#"] or [""]
    if not all(key and key.isascii() and key.isprintable() for key in keys):
        raise BitlaneError("an API key is empty, or not printable ASCII; give another, or none")
    return keys
