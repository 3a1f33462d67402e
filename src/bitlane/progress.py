"""A progress bar for long work."""

import sys
import time
from collections.abc import Iterable, Iterator, Sized
from typing import TypeVar

T = TypeVar("T")

PATIENCE_SECONDS = 0.5


def track(iterable: Iterable[T], description: str, total: int | None = None) -> Iterator[T]:
    """Yield the items. If that takes a while and stderr is a terminal, show a bar until it ends."""
    if total is None and isinstance(iterable, Sized):
        total = len(iterable)
    items = iter(iterable)
    watched = sys.stderr is not None and sys.stderr.isatty()
    deadline = time.monotonic() + PATIENCE_SECONDS
    for done, item in enumerate(items, start=1):
        yield item
        if watched and done != total and time.monotonic() > deadline:
            yield from _with_bar(items, description, done, total)
            return


def _with_bar(items: Iterator[T], description: str, done: int, total: int | None) -> Iterator[T]:
    # Importing rich takes longer than most of the work that is tracked.
    from rich.console import Console
    from rich.markup import escape
    from rich.progress import Progress

    with Progress(console=Console(stderr=True), transient=True, redirect_stdout=False) as progress:
        task = progress.add_task(escape(description), total=total, completed=done)
        for item in items:
            yield item
            progress.advance(task)
