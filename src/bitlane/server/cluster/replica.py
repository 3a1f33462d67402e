"""One engine, behind the routes of a plain server."""

import asyncio
from collections.abc import AsyncIterator, Callable

from prometheus_client import Metric
from ray import serve
from starlette.types import Message, Scope

from bitlane.engine import Model
from bitlane.errors import BitlaneError
from bitlane.server.app import make_routes
from bitlane.server.cluster.affinity import Affinity
from bitlane.server.service import Service, favour_the_engine
from bitlane.server.settings import ServerSettings


class Replica:
    def __init__(self, load: Callable[[], Model], settings: ServerSettings) -> None:
        self._service = Service(load(), settings)
        self._app = make_routes(self._service)
        favour_the_engine()

    async def answer(self, scope: Scope, body: bytearray, *, affinity: Affinity) -> AsyncIterator[Message]:
        """The ASGI messages of the response. To cancel the call is to disconnect. `affinity` is for the router."""
        incoming, outgoing = asyncio.Queue[Message](), asyncio.Queue[Message | None]()
        incoming.put_nowait({"type": "http.request", "body": bytes(body)})
        exchange = asyncio.ensure_future(self._app(scope, incoming.get, outgoing.put))
        exchange.add_done_callback(lambda _: outgoing.put_nowait(None))
        try:
            while message := await outgoing.get():
                yield message
            await exchange
        finally:
            incoming.put_nowait({"type": "http.disconnect"})

    async def metrics(self) -> tuple[str, list[Metric]]:
        return serve.get_replica_context().replica_id.unique_id, list(self._service.metrics.registry.collect())

    async def check_health(self) -> None:
        """Ray replaces a replica that raises here."""
        if failure := self._service.model.failure:
            raise BitlaneError(failure)
