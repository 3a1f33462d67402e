"""How a server is set up, and the limits that are the same for all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_BODY_BYTES = 16 * 2**20
MAX_CHOICES = 128  # n, times the prompts of a batch
MAX_TOKENIZED = 2**21  # tokens to or from /tokenize and /detokenize
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    alias: str
    api_keys: Sequence[str] = field(repr=False)
    allowed_hosts: Sequence[str]
    allowed_origins: Sequence[str]
    max_queue: int  # replies, running or waiting
    client_timeout: int  # for a body to arrive, or for a reader to take more
    shutdown_timeout: int
    # Options of `Model.generate`, and further ones of `Model.chat`, for requests that leave them out.
    defaults: Mapping[str, Any]
    chat_defaults: Mapping[str, Any]
