"""Calls on one model take turns."""

import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

PATIENCE_SECONDS = 1.0


class Turns:
    """A generation keeps its turn between steps, while its consumer holds the token.

    The consumer may never come back, so the turn is lost to a call from the same thread, or after a pause.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._holder: object = None
        self._thread, self._expiry = 0, 0.0

    @contextmanager
    def step(self, caller: object) -> Iterator[bool]:
        """Yields whether `caller` also took the step before."""
        with self._changed:
            while self._must_wait(caller):
                self._changed.wait(self._expiry - time.monotonic())
            continued, self._holder, self._thread = self._holder is caller, caller, threading.get_ident()
            try:
                yield continued
            finally:
                self._expiry = time.monotonic() + PATIENCE_SECONDS

    def finish(self, caller: object) -> None:
        if self._holder is caller:
            with self._changed:
                if self._holder is caller:
                    self._holder = None
                    self._changed.notify_all()

    def _must_wait(self, caller: object) -> bool:
        held = self._holder not in (None, caller) and self._thread != threading.get_ident()
        return held and time.monotonic() < self._expiry
