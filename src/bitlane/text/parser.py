"""A reply's text, as it comes, to its reasoning, content and tool calls."""

from collections.abc import Mapping
from typing import Any

from bitlane.text.message import Deltas, assemble
from bitlane.text.syntax import Syntax, Thought
from bitlane.text.syntax.scanner import Reading, Scanner
from bitlane.text.tools import Tool


class ReplyParser:
    """It never raises. Text that is no thought or call is content, and only the whitespace around markers is lost."""

    def __init__(self, syntax: Syntax, thought: Thought, tools: Mapping[str, Tool]) -> None:
        self.tools = tools
        self._scanner, self._fresh, self._all = Scanner(), Deltas(), Deltas()
        self._whole_calls: list[bool] = []
        self._reading = _gather(syntax.read_reply(self._scanner, thought, tools, self._fresh), self._whole_calls)

    def push(self, text: str, *, last: bool = False) -> Deltas:
        """The deltas that `text` settles. With `last`, all that was held back too."""
        self._scanner.text += text
        self._scanner.ended = last
        next(self._reading, None)
        deltas = Deltas(self._fresh)
        self._fresh.clear()
        self._all += deltas
        return deltas

    @property
    def message(self) -> dict[str, Any]:
        return assemble(self._all)

    @property
    def called(self) -> bool:
        """At the end, whether there were calls, and none was left unfinished."""
        return bool(self._whole_calls) and all(self._whole_calls)


def _gather(reading: Reading[list[bool]], results: list[bool]) -> Reading[None]:
    results += yield from reading
