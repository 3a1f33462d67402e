"""One request, from its body to the last byte of its answer."""

import asyncio
import math
from collections.abc import Callable, Iterable
from contextlib import ExitStack, suppress
from typing import Any, TypeVar

from starlette.requests import ClientDisconnect, Request
from starlette.types import Message, Receive, Scope, Send

from bitlane.engine import Reply
from bitlane.server.body import parse_body, read_body
from bitlane.server.errors import ApiError, api_error
from bitlane.server.protocols.base import Generation, Query, Served, Writer
from bitlane.server.service import Service
from bitlane.server.settings import MAX_CHOICES
from bitlane.server.wire import PING, Event, JsonResponse, encode_events

Result = TypeVar("Result")

PING_SECONDS = 15  # proxies and clients drop a stream that is silent, as in a queue or a long prompt
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Endpoint:
    """The ASGI app for one kind of request."""

    def __init__(self, service: Service, kind: type[Generation | Query]) -> None:
        self._service, self._kind = service, kind

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        with suppress(ClientDisconnect):
            await Exchange(self._service, Request(scope, receive), send).run(self._kind)


class Exchange:
    def __init__(self, service: Service, request: Request, send: Send) -> None:
        self._service, self._request, self._raw_send = service, request, send
        self._stream: Writer[Any] | None = None  # once the stream is open
        self._patience: float = service.settings.client_timeout

    async def run(self, kind: type[Generation | Query]) -> None:
        try:
            with self._service.places(1):
                answer = await self._answer(kind)
        except ClientDisconnect:
            raise
        except asyncio.CancelledError:  # the time for shutting down is over
            self._patience = 0
            answer = self._failure(ApiError("the server is shutting down; try again", status=503))
        except Exception as error:
            answer = self._failure(api_error(error, bad_input=False))
        if isinstance(answer, JsonResponse):
            await answer(self._request.scope, self._request.receive, self._send)
        else:
            await self._send({"type": "http.response.body", "body": encode_events(answer)})

    async def _answer(self, kind: type[Generation | Query]) -> JsonResponse | Iterable[Event]:
        """The response, or the events that end a stream."""
        model, settings = self._service.model, self._service.settings
        fields = await _off_the_loop(_read, kind, await read_body(self._request, settings.client_timeout))
        if isinstance(fields, Query):
            return JsonResponse(await _off_the_loop(fields.answer, model, settings))
        job = await _off_the_loop(fields.job)
        if job.choices > (most := min(MAX_CHOICES, settings.max_queue)):
            raise ApiError(f"the request has {job.choices} choices, and the limit is {most}; ask for fewer", "n")
        with self._service.places(job.choices - 1), ExitStack() as open_replies:
            replies: list[Reply] = []
            open_replies.callback(self._close, replies)
            await _off_the_loop(replies.extend, job.start(model, settings))
            writer = fields.writer(Served(model, self._service.alias, replies))
            if fields.stream:
                await self._send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
                self._stream = writer
            await self._write(writer.begin())
            await self._follow_all(writer)
            return writer.end() if fields.stream else JsonResponse(writer.whole())

    async def _follow_all(self, writer: Writer[Any]) -> None:
        """Until the replies finish, one fails, or the client leaves."""
        try:
            async with asyncio.TaskGroup() as tasks:
                watcher = tasks.create_task(self._watch_client())
                followers = [tasks.create_task(self._follow(writer, i)) for i in range(len(writer.replies))]
                while (await asyncio.wait(followers, timeout=PING_SECONDS if self._stream else None))[1]:
                    await self._send({"type": "http.response.body", "body": PING, "more_body": True})
                watcher.cancel()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _follow(self, writer: Writer[Any], index: int) -> None:
        async for update in writer.replies[index].updates(self._service.event_seconds if self._stream else math.inf):
            await self._write(writer.update(index, update))
        await self._write(writer.finish(index))

    async def _watch_client(self) -> None:
        while (await self._request.receive())["type"] != "http.disconnect":
            pass
        raise ClientDisconnect

    async def _write(self, events: Iterable[Event]) -> None:
        events = list(events)
        if events and self._stream:
            await self._send({"type": "http.response.body", "body": encode_events(events), "more_body": True})

    async def _send(self, message: Message) -> None:
        """It waits only if the client has stopped reading. One that stays so has left."""
        try:
            async with asyncio.timeout(self._patience):
                await self._raw_send(message)
        except TimeoutError:
            raise ClientDisconnect from None

    def _failure(self, error: ApiError) -> JsonResponse | Iterable[Event]:
        return self._stream.fail(error) if self._stream else error.response(self._request.scope)

    def _close(self, replies: list[Reply]) -> None:
        for reply in replies:
            reply.close()
            self._service.metrics.count_reply(reply)


def _read(kind: type[Generation | Query], body: bytearray) -> Generation | Query:
    return kind.model_validate(parse_body(body))


async def _off_the_loop(work: Callable[..., Result], *arguments: Any) -> Result:
    """For parsing, rendering, tokenizing and compiling, where a refusal is the request's fault."""
    try:
        return await asyncio.to_thread(work, *arguments)
    except Exception as error:
        raise api_error(error, bad_input=True) from None
