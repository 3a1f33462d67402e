"""JSON and server-sent events, as bytes."""

import json
from collections.abc import Iterable
from typing import Any

from starlette.responses import Response

Json = dict[str, Any]
Event = Json | str
PING = b": ping\n\n"  # a comment, which clients pass over

# ASCII, since text that a request gave may hold half a surrogate pair.
_encode = json.JSONEncoder(separators=(",", ":")).encode


class JsonResponse(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return _encode(content).encode()


def encode_events(events: Iterable[Event]) -> bytes:
    """An event with a "type" is named after it."""

    def lines(event: Event) -> str:
        if isinstance(event, str):
            return f"data: {event}\n\n"
        name = f"event: {event['type']}\n" if "type" in event else ""
        return f"{name}data: {_encode(event)}\n\n"

    return "".join(map(lines, events)).encode()
