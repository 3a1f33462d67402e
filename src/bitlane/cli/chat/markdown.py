"""Markdown as lines for a terminal. All of a reply's text is shown, which rich alone does not do."""

import re
from itertools import pairwise
from typing import Self

from markdown_it import MarkdownIt
from markdown_it.token import Token
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Heading, ListElement, ListItem, Markdown, TableElement
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

# Without these rules, `vector<int>`, `[1]: a source` and LaTeX's `\(x\)` are text, and a link shows where it leads.
_OFF = ["reference", "link", "image", "autolink", "escape", "entity", "lheading"]
_PARSER, _TABLELESS = (
    MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", *more]).disable(_OFF) for more in (["table"], [])
)
_OPERAND = re.compile(r"[A-Za-z0-9]")


class _Code(CodeBlock):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """In the terminal's own colours, and with no margin, so that it can be copied."""
        code = Syntax("", self.lexer_name, theme="ansi_dark").highlight(str(self.text).rstrip())
        code.rstrip()
        code.no_wrap, code.overflow = False, "fold"
        yield code


class _Heading(Heading):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield self.text


class _Item(ListItem):
    marker: str

    @classmethod
    def create(cls, markdown: Markdown, token: Token) -> Self:
        item = cls()
        item.marker = token.info + token.markup
        return item

    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        """A number stays as it was written, and so does an empty item: the whole answer may be `42.`"""
        margin = " " * (len(self.marker) + 1)
        lines = console.render_lines(self.elements, options.update(width=max(1, options.max_width - len(margin))))
        first = f"{'•' if lines and self.marker in '-*' else self.marker} "
        for number, line in enumerate(lines or [[]]):
            yield from (Segment(margin if number else first), *line, Segment.line())


class _List(ListElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        yield from self.items


class _Table(TableElement):
    def __rich_console__(self, console: Console, options: ConsoleOptions) -> RenderResult:
        for table in super().__rich_console__(console, options):
            assert isinstance(table, Table)
            table.show_edge = False
            for column in table.columns:
                column.overflow = "fold"
            yield table


class _Reply(Markdown):
    elements = Markdown.elements | {"fence": _Code, "code_block": _Code, "heading_open": _Heading, "table_open": _Table}
    elements |= {"bullet_list_open": _List, "ordered_list_open": _List, "list_item_open": _Item}

    def __init__(self, text: str) -> None:
        super().__init__("")
        self.parsed = _PARSER.parse(text)
        if _drops_cells(self.parsed, text):
            self.parsed = _TABLELESS.parse(text)
        for block in self.parsed:
            _keep_as_meant(block.children or [])


def _drops_cells(blocks: list[Token], text: str) -> bool:
    """A row is cut to the width of its table's head, and any `|`, even in code, starts a cell."""
    cells, width = [len(re.split(r"(?<!\\)\|", line.strip("> |"))) for line in text.split("\n")], 0
    for before, block in pairwise(blocks):
        if block.type == "th_open":
            width = 1 if before.type == "tr_open" else width + 1
        elif block.type == "td_open" and before.map and cells[before.map[0]] > width:
            return True
    return False


def _keep_as_meant(spans: list[Token]) -> None:
    """A model means its line breaks, as in a poem, and the signs in `2*3*4` and `__init__`."""
    opened = []
    for at, span in enumerate(spans):
        if span.type == "softbreak":
            span.type = "hardbreak"
        elif span.type in ("em_open", "strong_open"):
            opened.append(at)
        elif span.type in ("em_close", "strong_close"):
            start = opened.pop()
            before = "".join(each.content for each in spans[:start][-1:])
            after = "".join(each.content for each in spans[at + 1 : at + 2])
            if "_" in span.markup or _OPERAND.search(before[-1:] + after[:1]):
                spans[start] = spans[at] = Token("text", "", 0, content=span.markup)


def finished_length(text: str) -> int:
    """Of the blocks at the start that no further text can change."""
    *lines, _ = text.split("\n")
    starts = [token.map[0] for token in _PARSER.parse("\n".join(lines)) if token.map and not token.level]
    return sum(len(line) + 1 for line in lines[: starts[-1]]) if len(starts) > 1 else 0


def rendered(text: str, console: Console, *, is_thought: bool) -> list[str]:
    """With their styles, no wider than the terminal, and with no blank line at either end."""
    lines = console.render_lines(Text(text, "dim") if is_thought else _Reply(text), pad=False)
    with console.capture() as styled:
        for line in lines:
            console.print(_trimmed(line), soft_wrap=True)
    return styled.get().strip("\n").split("\n") if styled.get().strip() else []


def _trimmed(line: list[Segment]) -> Text:
    text = Text.assemble(*((segment.text, segment.style or "") for segment in line))
    text.rstrip()
    return text
