"""A request's body, within the limits."""

import asyncio
import json
import math
from itertools import count

from starlette.requests import Request

from bitlane.server.errors import ApiError
from bitlane.server.settings import MAX_BODY_BYTES, MAX_OBJECTS
from bitlane.server.wire import Json
from bitlane.text.schemas import MAX_DEPTH, is_too_deep


async def read_body(request: Request, timeout: float) -> bytearray:
    too_large = ApiError(f"the body is larger than the limit of {MAX_BODY_BYTES >> 20} MiB; send less", status=413)
    if int(request.headers.get("content-length", 0)) > MAX_BODY_BYTES:
        raise too_large
    if (encoding := request.headers.get("content-encoding", "")).lower() not in ("", "identity"):
        raise ApiError(f"the body has the Content-Encoding {encoding!r:.40}; send it uncompressed", status=415)
    body = bytearray()
    try:
        async with asyncio.timeout(timeout):
            async for chunk in request.stream():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise too_large
    except TimeoutError:
        raise ApiError(f"the body did not arrive within {timeout:g} seconds; send it again", status=408) from None
    return body


def parse_body(body: bytearray) -> Json:
    """Without the fields that are null, which means the same as leaving them out."""
    too_deep = ApiError(f"the body nests deeper than the limit of {MAX_DEPTH}; flatten it")
    objects = count(1)

    def counted(value: Json) -> Json:
        if next(objects) > MAX_OBJECTS:
            raise ApiError(f"the body has more JSON objects than the limit of {MAX_OBJECTS:,}; send fewer messages")
        return value

    try:
        fields = json.loads(body, object_hook=counted, parse_constant=_finite, parse_float=_finite)
    except RecursionError:
        raise too_deep from None
    except ValueError as error:
        raise ApiError(f"the body is not JSON: {error}; send a JSON object in UTF-8") from None
    if not isinstance(fields, dict):
        raise ApiError("the body is not a JSON object; send one")
    if is_too_deep(fields):
        raise too_deep
    return {name: value for name, value in fields.items() if value is not None}


def _finite(text: str) -> float:
    if not math.isfinite(number := float(text)):
        raise ValueError(f"{text:.40} is not a finite number")
    return number
