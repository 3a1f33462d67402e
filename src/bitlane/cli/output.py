"""What the commands print."""

import os
import re
import sys
from collections.abc import Iterable, Sequence
from typing import TextIO

_CONTROLS = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def printable(text: str) -> str:
    """With the characters that would steer a terminal spelt out."""
    return _CONTROLS.sub(lambda control: f"\\x{ord(control[0]):02x}", text)


def is_screen(stream: TextIO) -> bool:
    """Whether it is a terminal that can move its cursor."""
    return stream.isatty() and os.environ.get("TERM", "dumb") not in ("dumb", "unknown")


def note(text: str) -> None:
    """A line that is no part of the result. A screen gets it dimmed, and broken between words."""
    if sys.stderr and is_screen(sys.stderr):
        from rich.console import Console
        from rich.text import Text

        Console(stderr=True).print(Text(printable(text), "dim"))
    elif sys.stderr:
        print(printable(text), file=sys.stderr)


def print_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """In Markdown, padded so that it reads well as it is."""
    lines = [header, *([printable(str(cell)) for cell in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    for line in lines:
        print(f"| {' | '.join(cell.ljust(width) for cell, width in zip(line, widths, strict=True))} |")
