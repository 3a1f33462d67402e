"""Who may ask. These are plain ASGI middleware, which lets disconnects through."""

import hmac
import ipaddress
from abc import ABC, abstractmethod
from collections.abc import Sequence
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from bitlane.server.errors import ApiError

ANY = "*"
OPEN_PATHS = ("/health", "/v1/health")


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.removesuffix(".") == "localhost"


def host_name(authority: str) -> str:
    """In lower case, without a port or brackets. Empty if `authority` is not one."""
    try:
        parts = urlsplit(f"//{authority}")
    except ValueError:
        return ""
    return (parts.hostname or "") if parts.netloc == authority and "@" not in authority else ""


class Guard(ABC):
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self.refusal(scope["path"], Headers(scope=scope))
        await (refusal.response(scope) if refusal else self._app)(scope, receive, send)

    @abstractmethod
    def refusal(self, path: str, headers: Headers) -> ApiError | None: ...


class SiteGuard(Guard):
    """Any web page can post to a loopback port, and one whose name comes to point there can read the answer too."""

    def __init__(self, app: ASGIApp, hosts: Sequence[str], origins: Sequence[str]) -> None:
        super().__init__(app)
        self._hosts, self._origins = {host_name(host) for host in hosts} - {""}, origins

    def refusal(self, path: str, headers: Headers) -> ApiError | None:
        host, origin = headers.get("host", ""), headers.get("origin")
        name = host_name(host)
        known = is_loopback(name) or name in self._hosts
        if not known and ANY not in self._hosts:
            return ApiError(f"the host {host!r:.80} is not this server's; admit it with --allow-host", status=403)
        if origin is None or origin in self._origins or ANY in self._origins or (known and origin == f"http://{host}"):
            return None
        return ApiError(f"pages of {origin!r:.80} may not use this server; admit them with --allow-origin", status=403)


class KeyGuard(Guard):
    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        super().__init__(app)
        self._keys = [key.encode() for key in keys]

    def refusal(self, path: str, headers: Headers) -> ApiError | None:
        if not self._keys or path in OPEN_PATHS:
            return None
        scheme, _, token = headers.get("authorization", "").partition(" ")
        offered = (token.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", ""))
        if any(hmac.compare_digest(key, given.encode("latin-1")) for key in self._keys for given in offered):
            return None
        message = "the API key is missing or wrong; send it as Authorization: Bearer, or as x-api-key"
        return ApiError(message, status=401, code="invalid_api_key")
