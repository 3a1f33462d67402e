"""What a family of models must say of how it writes thoughts and tool calls."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from enum import Enum, auto
from typing import Any

from bitlane.text.message import Deltas
from bitlane.text.schemas import Schema, branches, literal
from bitlane.text.syntax.scanner import NEVER, Match, Reading, Scanner
from bitlane.text.tools import Tool, properties, required

Call = tuple[str, Mapping[str, Any]]  # a name and its arguments
# From a rule's name, a parameter's name, its alternatives and its tool, to Lark that defines the rule.
PairRules = Callable[[str, str, list[Schema], Tool], Iterator[str]]

MAX_PARAMETERS = 64  # llguidance gives a rule that many bits
LONGEST_COUNTED = 256  # a longer `maxLength` slows each mask, and llguidance cannot intersect it with another rule
# Models write either Python's spelling or JSON's.
PYTHON_WORDS = {"True": "true", "False": "false", "None": "null", "true": "true", "false": "false", "null": "null"}


class Thought(Enum):
    """Where the prompt leaves the model."""

    OPEN = auto()
    POSSIBLE = auto()
    OVER = auto()


class Syntax(ABC):
    thought_tags = ("<think>", "</think>")
    tags: tuple[str, ...] = ()  # control tokens that its reader must see, beyond those that always print
    # A scanner's pattern for the start of a call, with the group `name`. It is more than a mention of the marker.
    opening: str
    # A shorter one, from which a grammar can take over.
    trigger: str
    # The call is the whole reply, so there is at most one, and only a tool's name tells it from an answer.
    bare = False
    before_calls = "\n"  # what parts them from the content
    before_answer = ""  # what the model writes between its thought and the content

    def read_reply(
        self, scanner: Scanner, thought: Thought, tools: Mapping[str, Tool], out: Deltas
    ) -> Reading[list[bool]]:
        """A thought, and then content and calls. Returns for each call whether it was whole."""
        opening, closing = (re.escape(tag) for tag in self.thought_tags)
        call = f" {self.opening}" if tools else NEVER
        marked_call = NEVER if self.bare else call
        opened, whole = None, []
        if thought is Thought.OPEN or (
            thought is Thought.POSSIBLE and (yield from scanner.take(f" (?:{opening}|(?={closing}))"))
        ):
            yield from scanner.skip_space()
            opened = yield from _read_thought(scanner, f" {closing}|{marked_call}", tools, out)
            if not opened:
                yield from scanner.skip_space()
        if self.bare and (opened := (yield from scanner.take(call))) and opened["name"] not in tools:
            out.content(opened[0])
            opened = None
        while opened := opened or (yield from scanner.until(marked_call, out.content)):
            whole.append((yield from self.read(scanner, opened, tools, out)))
            opened = None
            yield from scanner.skip_space()
        return whole

    @abstractmethod
    def read(self, scanner: Scanner, opened: Match, tools: Mapping[str, Tool], out: Deltas) -> Reading[bool]:
        """Read on from `opening`, to the end of the call. Returns whether it was whole."""

    @abstractmethod
    def write(self, calls: list[Call]) -> str:
        """Calls as the model writes them."""

    @abstractmethod
    def calls_rules(self, several: bool) -> Iterator[str]:
        """Lark that defines `calls`, from `call` and `SPACE`."""

    @abstractmethod
    def call_rules(self, rule: str, tool: Tool) -> Iterator[str]:
        """Lark that defines `rule` as a call of `tool`. The names of other rules start with it."""


def _read_thought(scanner: Scanner, end: str, tools: Mapping[str, Tool], out: Deltas) -> Reading[Match | None]:
    """Returns the call that ends it, if one does. A model that quotes its instructions names no real tool."""
    while (found := (yield from scanner.until(end, out.reasoning))) and (name := found.groupdict().get("name")):
        if name in tools:
            return found
        out.reasoning(found[0])
    return None


def inside_string(text: str) -> str:
    return literal(text)[1:-1]


def parameter_rules(rule: str, tool: Tool, pair_rules: PairRules, separator: str = "") -> Iterator[str]:
    """Lark for named parameters in any order, each at most once. Where any name will do, it is `any_parameters`."""
    forms = [f"{rule}_{index}" for index in range(len(tool.forms))]
    yield f"{rule}: {' | '.join(forms)}"
    for name, form in zip(forms, tool.forms, strict=True):
        parameters = dict.fromkeys(required(form), True) | properties(form)
        if len(parameters) > MAX_PARAMETERS:
            raise ValueError(f"it has more than {MAX_PARAMETERS} parameters")
        if not parameters:
            yield f"{name}: any_parameters" if form.get("additionalProperties") or "allOf" in form else f'{name}: ""'
            continue
        # A bit records each parameter that was written. The required ones have the lowest.
        choices = [f'"" %if is_ones([0:{len(required(form))}])' if required(form) else '""']
        for bit, (key, schema) in enumerate(parameters.items()):
            choices.append(f"{name}_separator::_ {name}_{bit} {name}_rest::set_bit({bit}) %if bit_clear({bit})")
            yield from pair_rules(f"{name}_{bit}", key, branches(schema, tool.parameters), tool)
        yield f"{name}: {name}_rest::0x0"
        yield f"{name}_rest::_: {' | '.join(choices)}"
        yield f'{name}_separator::_: "" %if eq(_, 0) | {literal(separator)} %if ne(_, 0)'


def limited_text(part: Schema, tool: Tool, without_end: str) -> str:
    """Lark for a string without escapes, or "" if any will do. `without_end` is the texts that do not hold its end."""
    from llguidance import regex_to_lark

    limits, least, most = [], int(part.get("minLength", 0)), part.get("maxLength")
    is_long = most is not None and most > LONGEST_COUNTED
    if is_long and not tool.strict:
        is_long, most = False, None
    if least or most is not None:
        limits.append(f"/(?s:.){{{least},{'' if most is None else int(most)}}}/")
    if isinstance(wanted := part.get("pattern"), str):
        before, after = ("" if wanted.startswith("^") else "(?s:.*)"), ("" if wanted.endswith("$") else "(?s:.*)")
        limits.append(f"/{before}({regex_to_lark(wanted.removeprefix('^').removesuffix('$'), 'dw')}){after}/")
    return f"({' & '.join(limits if is_long else [*limits, without_end])})" if limits else ""
