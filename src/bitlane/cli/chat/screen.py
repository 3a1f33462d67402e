"""Drawing a reply on a terminal as it streams.

Markdown's meaning may change as more comes, so the last block is rendered again and again, and the lines that differ
are written over. Finished blocks are left alone, and scroll away as ordinary output does.
"""

import asyncio
import logging
import sys
import termios
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from itertools import takewhile

from rich.console import Console

from bitlane.cli.chat.markdown import finished_length, rendered
from bitlane.cli.output import printable
from bitlane.engine import Reply

FRAME_SECONDS = 1 / 30
DRAWING_SHARE = 1 / 20  # of the time, at most: the engine's thread needs the interpreter too


def show(reply: Reply) -> None:
    page = Page(Console())

    async def follow() -> None:
        next_frame = 0.0
        async for update in reply.updates(FRAME_SECONDS):
            for delta in update.deltas:
                page.add(delta.text, is_thought=delta.kind == "reasoning")
            if (started := time.monotonic()) >= next_frame:
                page.draw()
                next_frame = started + min(1, (time.monotonic() - started) / DRAWING_SHARE)

    with _undisturbed(), asyncio.Runner() as runner:
        try:
            runner.get_loop().run_until_complete(follow())  # `run` would log a Ctrl-C that lands within the task
        finally:
            page.draw()


class Page:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._open, self._is_thought = "", False  # the text whose lines may yet change
        self._shown: list[str] = []  # those lines, on the screen
        self._gap: list[str] = []  # above them

    def add(self, text: str, *, is_thought: bool) -> None:
        if is_thought != self._is_thought:
            self._finish(len(self._open))
        self._open, self._is_thought = self._open + printable(text.replace("\r", "")), is_thought

    def draw(self) -> None:
        self._finish(max(0, self._open.rfind("\n\n")) if self._is_thought else finished_length(self._open))
        self._write_over(self._lines(self._open))

    def _finish(self, length: int) -> None:
        if lines := self._lines(self._open[:length]):
            self._write_over(lines)
            self._shown, self._gap = [], [""]
        self._open = self._open[length:]

    def _lines(self, text: str) -> list[str]:
        lines = rendered(text, self._console, is_thought=self._is_thought) if text else []
        return lines and self._gap + lines

    def _write_over(self, lines: list[str]) -> None:
        """The cursor is below the shown lines. Those that have scrolled off the screen stay as they are."""
        same = len(list(takewhile(lambda pair: pair[0] == pair[1], zip(self._shown, lines, strict=False))))
        kept = max(same, len(self._shown) - self._console.height + 1)
        up = f"\x1b[{len(self._shown) - kept}A\r\x1b[J" if kept < len(self._shown) else ""
        self._console.file.write(up + "".join(f"{line}\n" for line in lines[kept:]))
        self._console.file.flush()
        self._shown[kept:] = lines[kept:]


@contextmanager
def _undisturbed() -> Iterator[None]:
    """Typed keys and warnings would move the cursor, so they show afterwards."""
    log, held = logging.getLogger("bitlane"), list[logging.LogRecord]()

    def hold(record: logging.LogRecord) -> bool:
        held.append(record)
        return False

    def release() -> None:
        log.removeFilter(hold)
        for record in held:
            log.handle(record)

    with ExitStack() as afterwards:
        log.addFilter(hold)
        afterwards.callback(release)
        if sys.stdin.isatty():
            modes = termios.tcgetattr(sys.stdin)
            afterwards.callback(termios.tcsetattr, sys.stdin, termios.TCSANOW, modes)
            termios.tcsetattr(sys.stdin, termios.TCSANOW, [*modes[:3], modes[3] & ~termios.ECHO, *modes[4:]])
        yield
