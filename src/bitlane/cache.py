"""The user's cache, and writes that never leave a file half done."""

import os
import signal
import threading
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


def cache_folder() -> Path:
    """Where compiled kernels and converted models are kept. The folder may not exist yet."""
    if chosen := os.environ.get("BITLANE_CACHE"):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "bitlane"


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Yield a path to write to, which becomes `path` in one step if the block ends well.

    Missing folders are made. Of several writers at once, the last to finish wins.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{uuid.uuid4().hex}.partial")
    with _removed_at_the_end(partial):
        yield partial
        partial.replace(path)


@contextmanager
def _removed_at_the_end(path: Path) -> Iterator[None]:
    """Even if a signal ends the process, which skips `finally`. Only the main thread may catch those."""

    def remove_and_end(number: int, _: object) -> None:
        path.unlink(missing_ok=True)
        signal.signal(number, signal.SIG_DFL)
        signal.raise_signal(number)

    is_main = threading.current_thread() is threading.main_thread()
    fatal = [each for each in (signal.SIGTERM, signal.SIGHUP) if is_main and signal.getsignal(each) is signal.SIG_DFL]
    try:
        for number in fatal:
            signal.signal(number, remove_and_end)
        yield
    finally:
        path.unlink(missing_ok=True)
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)
