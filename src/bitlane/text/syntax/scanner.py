"""Reads text that is still arriving. A reader is a generator, which yields when it needs more."""

import re
from collections.abc import Callable, Generator
from functools import cache
from typing import Any, TypeVar, cast

Result = TypeVar("Result")
Reading = Generator[None, None, Result]
Match = re.Match[str]

# Whitespace around a marker. It is bounded, because it is held back and scanned again with every token.
GAP = r"[ \t\r\n]{0,32}"
NEVER = "(?!)"


@cache
def compiled(pattern: str, ended: bool = True) -> Any:
    """In `pattern`, a space stands for GAP, and \\Z for the end of the whole text.

    No match may be the start of a longer one, since a token can end anywhere.
    """
    import regex  # it has the partial matches that `re` lacks, and is slow to import

    return regex.compile(pattern.replace(" ", GAP).replace(r"\Z", r"\Z" if ended else NEVER), regex.DOTALL)


class Scanner:
    """What it gives depends on the text alone, and not on how that was cut."""

    def __init__(self) -> None:
        self.text = ""
        self.ended = False

    def take(self, pattern: str) -> Reading[Match | None]:
        """Take the match at the start, if there is one."""
        while (found := compiled(pattern, self.ended).match(self.text, partial=not self.ended)) and found.partial:
            yield
        if found:
            self.text = self.text[found.end() :]
        return cast("Match | None", found)

    def until(self, pattern: str, send: Callable[[str], None]) -> Reading[Match | None]:
        """Send on the text before the next match, and take that. With no match, all is sent."""
        while True:
            found = self._first(compiled(pattern, self.ended))
            start = found.start() if found else len(self.text)
            send(self.text[:start])
            if found and not found.partial:
                self.text = self.text[found.end() :]
                return cast("Match", found)
            self.text = self.text[start:]
            if self.ended:
                return None
            yield

    def _first(self, pattern: Any) -> Any:
        """`regex` prefers a whole match to an earlier one that is partial, and that would depend on the cut."""
        found, place = pattern.search(self.text, partial=not self.ended), 0
        while found and not found.partial and not self.ended and place < found.start():
            begun = pattern.search(self.text, place, found.start(), partial=True)
            place = begun.start() if begun else found.start()
            if place < found.start() and (earlier := pattern.match(self.text, place, partial=True)):
                return earlier
            place += 1
        return found

    def skip_space(self) -> Reading[None]:
        while not (rest := self.text.lstrip(" \t\r\n")) and not self.ended:
            self.text = ""
            yield
        self.text = rest
