"""What all requests share: the model, the settings, the metrics and the queue."""

import gc
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from bitlane.engine import Model
from bitlane.errors import BitlaneError
from bitlane.server.errors import queue_full
from bitlane.server.metrics import Metrics
from bitlane.server.settings import ServerSettings

EVENT_SECONDS = 0.025  # of one stream, at least
EVENTS_A_SECOND = 1000  # of all streams, at most
# The longest that the engine's thread waits for Python while a request is prepared. The default is several tokens.
SWITCH_SECONDS = 0.0002


class Service:
    def __init__(self, model: Model, settings: ServerSettings) -> None:
        _rehearse(model, settings)
        self.model, self.settings, self.metrics = model, settings, Metrics()
        self.alias, self._queued = settings.alias or model.info.name, 0
        self.metrics.queued.set_function(lambda: self._queued)

    @property
    def event_seconds(self) -> float:
        """Tokens that come within this time share an event. Each takes Python from the engine's thread."""
        return max(EVENT_SECONDS, self._queued / EVENTS_A_SECOND)

    @contextmanager
    def places(self, count: int) -> Iterator[None]:
        """Holds places in the queue. The engine does the waiting; this only bounds it."""
        if self._queued + count > self.settings.max_queue:
            raise queue_full(self.settings.max_queue)
        self._queued += count
        try:
            yield
        finally:
            self._queued -= count


def favour_the_engine() -> None:
    """For a process that does nothing but serve, once all is loaded."""
    gc.freeze()  # a sweep of the vocabulary and the programs would stall every reply
    sys.setswitchinterval(SWITCH_SECONDS)


def _rehearse(model: Model, settings: ServerSettings) -> None:
    """Refuses bad defaults, and loads what a first request would wait for: the template, the parser and grammars."""
    nothing: dict[str, Any] = {"max_tokens": 0}
    model.generate([0], **{**settings.defaults, **nothing}).wait()
    with suppress(BitlaneError):  # a model without a template or an end token still completes text
        model.generate([0], schema={}, max_tokens=0).wait()
        _ = model.chat([{"role": "user", "content": "Hi"}], max_tokens=0).message
