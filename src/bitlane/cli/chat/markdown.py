"""Markdown as lines for a terminal. All of a reply's text is shown, which rich alone does not do."""

from markdown_it import MarkdownIt
from rich.console import Console, ConsoleOptions, RenderResult
from rich.markdown import CodeBlock, Heading, Markdown, TableElement
from rich.segment import Segment
from rich.syntax import Syntax
from rich.table import Table
from rich.text import Text

# Without these rules, `vector<int>` and `[1]: a source` are text, and a link shows where it leads.
_PARSER = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"])
_PARSER.disable(["reference", "link", "image", "autolink"])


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

    def __init__(self, text: str) -> None:
        super().__init__("")
        self.parsed = _PARSER.parse(text)
        for token in (child for block in self.parsed for child in block.children or ()):
            if token.type == "softbreak":  # a model means its line breaks, as in a poem
                token.type = "hardbreak"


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
