"""What all requests share: the model, the settings, the metrics and the queue."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from bitlane.engine import Model
from bitlane.errors import BitlaneError
from bitlane.server.errors import ApiError
from bitlane.server.metrics import Metrics
from bitlane.server.settings import ServerSettings

EVENT_SECONDS = 0.025  # of one stream, at least
EVENTS_A_SECOND = 1000  # of all streams, at most


class Service:
    def __init__(self, model: Model, settings: ServerSettings) -> None:
        _rehearse(model, settings)
        self.model, self.settings, self.metrics = model, settings, Metrics()
        self._queued = 0
        self.metrics.queued.set_function(lambda: self._queued)

    @property
    def event_seconds(self) -> float:
        """Tokens that come within this time share an event. Each takes Python from the engine's thread."""
        return max(EVENT_SECONDS, self._queued / EVENTS_A_SECOND)

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Holds places in the queue. The engine does the waiting; this only bounds it."""
        if self._queued + count > self.settings.max_queue:
            message = f"the queue is full, at {self.settings.max_queue} replies; try again, or raise --max-queue"
            raise ApiError(message, status=429, code="rate_limit_exceeded")
        self._queued += count
        try:
            yield
        finally:
            self._queued -= count


def _rehearse(model: Model, settings: ServerSettings) -> None:
    """Refuses bad defaults, and loads what a first request would wait for: the template, the parser and grammars."""
    nothing: dict[str, Any] = {"max_tokens": 0}
    model.generate([0], **{**settings.defaults, **nothing}).wait()
    with suppress(BitlaneError):  # a model without a template or an end token still completes text
        model.generate([0], schema={}, max_tokens=0).wait()
        _ = model.chat([{"role": "user", "content": "Hi"}], max_tokens=0).message
