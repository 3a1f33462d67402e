"""The thread that steps an engine.

Callers only put messages in a queue and wait on their own. So they hold no lock, and Ctrl-C, which Python gives to the
main thread, can leave nothing half done.
"""

import math
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import SimpleQueue

from bitlane.engine.engine import Engine
from bitlane.engine.request import Request
from bitlane.engine.runner import Runner
from bitlane.errors import BitlaneError

Message = tuple[Request, ...] | Request | None  # new requests, one that was cancelled, or only a nudge


class Worker:
    """It serves the process that made it."""

    def __init__(self, runner: Runner) -> None:
        self.process, self._inbox = os.getpid(), SimpleQueue[Message]()
        self._engine: Engine | None = Engine(runner)
        self._is_stopping = False
        self.failure: str | None = None  # of the latest step
        self._thread = threading.Thread(target=self._serve, name="bitlane", daemon=True)
        self._thread.start()

    @property
    def load(self) -> tuple[int, int]:
        """How many requests are running, and how many are waiting."""
        engine = self._engine
        return (len(engine.scheduler.running), len(engine.scheduler.waiting)) if engine else (0, 0)

    def submit(self, *requests: Request) -> None:
        self._inbox.put(requests)

    def cancel(self, request: Request) -> None:
        if request.outcome is None:
            request.is_cancelled = True
            self._inbox.put(request)

    def notify(self, request: Request, has_news: Callable[[], object], wake: Callable[[], None]) -> None:
        """Calls `wake`, from any thread, once `request` may have news."""
        if self.process != os.getpid():
            raise BitlaneError("this reply was started before a fork, in another process; make the call again here")
        if wake not in request.waiters:
            request.waiters.append(wake)
        self._inbox.put(None)  # it may have been paused
        if self._engine is None and request.outcome is None:  # it was sent as the model closed
            request.end("cancelled")
        if has_news():
            wake()

    def wait(self, request: Request, has_news: Callable[[], object]) -> None:
        """Ctrl-C cancels the request."""
        try:
            while not has_news():
                bell = SimpleQueue[None]()
                self.notify(request, has_news, partial(bell.put, None))
                bell.get()
        except BaseException:
            self.cancel(request)
            raise

    def finish(self, request: Request) -> None:
        """Waits for its end, and raises its error."""
        request.taken = math.inf
        self.wait(request, lambda: request.outcome is not None)
        if isinstance(request.outcome, Exception):
            raise request.outcome

    def stop(self) -> None:
        """Cancels all requests, and lets go of the model."""
        self._is_stopping = True
        for request in self._engine.requests if self._engine else ():
            request.is_cancelled = True
        self._inbox.put(None)
        with suppress(RuntimeError):  # the collector may drop a model on its own thread
            self._thread.join()

    def _serve(self) -> None:
        assert self._engine
        is_busy = False
        while not self._is_stopping:
            try:
                self._read_inbox(self._engine, wait=not is_busy)
                if is_busy := self._engine.step():
                    self.failure = None
            except Exception as error:  # the device failed, and what it holds is in doubt
                self.failure = str(error) or type(error).__name__
                failed, self._engine = self._engine.requests, Engine(self._engine.runner)
                while failed:
                    failed.pop().end(error)
        engine, self._engine = self._engine, None
        self._read_inbox(engine, wait=False)
        for request in engine.requests:
            engine.cancel(request)

    def _read_inbox(self, engine: Engine, *, wait: bool) -> None:
        while wait or not self._inbox.empty():
            message, wait = self._inbox.get(), False
            if isinstance(message, Request):
                engine.cancel(message)
            else:
                for request in message or ():
                    engine.add(request)
