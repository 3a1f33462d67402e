"""Failures, in the shape that each protocol's clients expect."""

import logging
import traceback
from dataclasses import dataclass
from typing import Any

from pydantic import ValidationError
from starlette.datastructures import Headers
from starlette.types import Scope

from bitlane.errors import BitlaneError, PromptTooLong
from bitlane.server.wire import JsonResponse

log = logging.getLogger("bitlane.server")

RETRY_AFTER_SECONDS = 1
_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


@dataclass
class ApiError(Exception):
    message: str
    param: str | None = None
    status: int = 400
    code: str | None = None

    def openai(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}}

    def anthropic(self) -> dict[str, Any]:
        kind = "api_error" if self.status >= 500 else _TYPES.get(self.status, "invalid_request_error")
        return {"type": "error", "error": {"type": kind, "message": self.message}}

    def response(self, scope: Scope) -> JsonResponse:
        anthropic = scope["path"].startswith("/v1/messages") or "anthropic-version" in Headers(scope=scope)
        headers = {"Retry-After": str(RETRY_AFTER_SECONDS)} if self.status in (429, 503) else {}
        headers |= {"WWW-Authenticate": "Bearer"} if self.status == 401 else {}
        return JsonResponse(self.anthropic() if anthropic else self.openai(), self.status, headers)


def unsupported(param: str, remedy: str = "leave it out") -> ApiError:
    return ApiError(f"{param} is not supported; {remedy}", param, code="unsupported_parameter")


def queue_full(limit: int) -> ApiError:
    message = f"the queue is full, at {limit} replies; try again, or raise --max-queue"
    return ApiError(message, status=429, code="rate_limit_exceeded")


def api_error(error: Exception, *, bad_input: bool) -> ApiError:
    """Clients retry a 5xx, so what the library refuses at the call, which is `bad_input`, is a 400."""
    match error:
        case ApiError():
            return error
        case ValidationError():
            first = error.errors()[0]
            param = ".".join(map(str, first["loc"]))
            return ApiError(f"{param}: {first['msg']}", param)
        case PromptTooLong():  # Claude Code compacts its history on these words
            message = f"prompt is too long: {error.tokens} tokens > {error.context} maximum"
            return ApiError(message, code="context_length_exceeded")
        case BitlaneError():
            return ApiError(str(error), status=400 if bad_input else 500)
    # The exception's own text may quote a prompt.
    log.error("%s at\n%s", type(error).__name__, "".join(traceback.format_tb(error.__traceback__)))
    return ApiError("the server failed on this request; its log has the place", status=500)
