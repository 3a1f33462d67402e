"""The guards of a plain server, in front of the replicas. It outlives them, so it can tell a client that one died."""

import asyncio
from contextlib import suppress

from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4, Metric, generate_latest
from ray import serve
from ray.exceptions import RayError
from ray.serve.exceptions import BackPressureError, RayServeException
from ray.serve.handle import DeploymentHandle
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from bitlane.server.app import guarded
from bitlane.server.body import read_body
from bitlane.server.cluster.affinity import affinity_of
from bitlane.server.errors import ApiError, queue_full
from bitlane.server.settings import ServerSettings
from bitlane.server.wire import Json, encode_events

PAGE_SECONDS = 5  # that a GET, such as /health, waits for a replica


class Relay:
    """An ASGI app."""

    def __init__(self, replicas: DeploymentHandle, settings: ServerSettings) -> None:
        self._replicas, self._streaming, self._settings = replicas, replicas.options(stream=True), settings

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            try:
                async with asyncio.timeout(PAGE_SECONDS if scope["method"] == "GET" else None):
                    if (scope["method"], scope["path"]) == ("GET", "/metrics"):
                        await (await self._metrics())(scope, receive, send)
                    else:
                        await self._relay(Request(scope, receive), send)
            except ApiError as error:
                await error.response(scope)(scope, receive, send)
            except BackPressureError:
                await queue_full(self._settings.max_queue).response(scope)(scope, receive, send)
            except (TimeoutError, RayError, RayServeException):
                await _unavailable().response(scope)(scope, receive, send)

    async def _relay(self, request: Request, send: Send) -> None:
        body = await read_body(request, self._settings.client_timeout)
        affinity = await asyncio.to_thread(affinity_of, body)
        headers = [(name, value) for name, value in request.scope["headers"] if name == b"anthropic-version"]
        scope = {key: request.scope[key] for key in ("type", "method", "path", "query_string")} | {"headers": headers}
        messages, start, events = self._streaming.answer.remote(scope, body, affinity=affinity), None, 0
        is_open = False  # the start waits for some of the body, so that until then a failure can have its status
        try:
            async for message in messages:
                if message["type"] == "http.response.start":
                    start = message
                    continue
                if start and not is_open:
                    is_open = True
                    await send(start)
                events += message["body"].count(b"\ndata: ")
                await send(message)
                if not message.get("more_body"):
                    return
        except asyncio.CancelledError:  # Ray's word for a disconnect
            messages.cancel()
            raise
        except RayError:
            if not is_open:
                raise
            await send(
                {"type": "http.response.body", "body": encode_events([_last_event(request.scope["path"], events)])}
            )

    async def _metrics(self) -> Response:
        families = _Families()
        for answer in await self._replicas.broadcast("metrics").results_async(return_exceptions=True):
            if not isinstance(answer, BaseException):
                families.add(*answer)
        return Response(generate_latest(families), media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Families:
    """The metrics of all replicas, each under its own label."""

    def __init__(self) -> None:
        self._by_name: dict[str, Metric] = {}

    def add(self, replica: str, families: list[Metric]) -> None:
        for family in families:
            merged = self._by_name.setdefault(family.name, Metric(family.name, family.documentation, family.type))
            merged.samples += [each._replace(labels=each.labels | {"replica": replica}) for each in family.samples]

    def collect(self) -> list[Metric]:
        return list(self._by_name.values())


def _unavailable() -> ApiError:
    return ApiError("the replica has stopped, or none is ready; try again", status=503, code="replica_unavailable")


def _last_event(path: str, events_sent: int) -> Json:
    error = _unavailable()
    if path.startswith("/v1/messages"):
        return error.anthropic()
    if path.endswith("/responses"):
        return error.openai()["error"] | error.openai() | {"type": "error", "sequence_number": events_sent}
    return error.openai()


class _OnlyHttp:
    """Ray also sends its lifespan events, and WebSockets."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._app(scope, receive, send)


@serve.ingress()
class Gateway:
    def __init__(self, replicas: DeploymentHandle, settings: ServerSettings) -> None:
        self._guarded = guarded(Relay(replicas, settings), settings)

    def __serve_build_asgi_app__(self) -> ASGIApp:
        return _OnlyHttp(self._guarded)
