"""What ties a request to the replica that has read its start."""

import hashlib
from collections.abc import Sequence
from typing import NamedTuple

from bitlane.server.body import parse_body
from bitlane.server.errors import ApiError
from bitlane.server.protocols.base import text_of

# A replica is overloaded if it has this many more requests than the idlest, and also this share more.
EXTRA_REQUESTS, EXTRA_SHARE = 8, 0.25
PROMPT_START = 256  # characters or tokens


class Affinity(NamedTuple):
    key: bytes = b""
    is_conversation: bool = False  # else its key only breaks ties

    def choose(self, loads: Sequence[int]) -> int:
        """The place of the first replica that is not overloaded, given their requests in the key's order."""
        least = min(loads)
        most = least + max(EXTRA_REQUESTS, least * EXTRA_SHARE) * self.is_conversation
        return next(place for place, load in enumerate(loads) if load <= most)


def affinity_of(body: bytearray) -> Affinity:
    """A conversation is known by its user's first words, which no later turn changes. Agents do change the rest."""
    try:
        match parse_body(body):
            case {"messages": list(items)} | {"input": list(items)}:
                said = (item.get("content") for item in items if isinstance(item, dict) and item.get("role") == "user")
                return Affinity(_digest(text_of(next(said, None), "content")), True)
            case {"input": str(text)}:
                return Affinity(_digest(text), True)
            case {"prompt": str() | list() as prompt}:
                return Affinity(_digest(prompt[:PROMPT_START]))
    except ApiError:  # the replica will name the fault
        pass
    return Affinity()


def _digest(start: object) -> bytes:
    return hashlib.blake2b(ascii(start).encode()).digest()
