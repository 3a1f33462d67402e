"""How a server is set up, and the limits that are the same for all."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

MAX_BODY_BYTES = 16 * 2**20
MAX_CHOICES = 128  # n, times the prompts of a batch
MAX_OBJECTS = 2**16  # in a body: its messages, parts, calls and schemas
MAX_ECHOED_ALTERNATIVES = 20  # for each token of a prompt
MAX_TOKENIZED = 2**21  # tokens to or from /tokenize and /detokenize
MAX_STOPS, MAX_STOP_LENGTH = 64, 1024


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    alias: str | None = None  # by default, the file's name
    api_keys: Sequence[str] = field(default=(), repr=False)
    allowed_hosts: Sequence[str] = ()  # beside loopback
    allowed_origins: Sequence[str] = ()
    max_queue: int = 1024  # replies, running or waiting
    client_timeout: int = 60  # for a body to arrive, or for a reader to take more
    shutdown_timeout: int = 20
    # Options of `Model.generate`, and further ones of `Model.chat`, for requests that leave them out.
    defaults: Mapping[str, Any] = field(default_factory=dict)
    chat_defaults: Mapping[str, Any] = field(default_factory=dict)
