"""Gemma 4's calls, in which keys are bare and a token of its own quotes a string."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from bitlane.text.message import Deltas
from bitlane.text.schemas import Schema, branches, literal
from bitlane.text.syntax.base import Call, Syntax, limited_text, parameter_rules
from bitlane.text.syntax.literals import read_literal
from bitlane.text.syntax.scanner import Match, Reading, Scanner
from bitlane.text.tools import Tool

START, END, QUOTE = "<|tool_call>", "<tool_call|>", '<|"|>'
_PLAIN_LIST = {"type", "items", "title", "description", "default"}


class Gemma(Syntax):
    """<|tool_call>call:f{k:<|"|>v<|"|>,n:1}<tool_call|>"""

    thought_tags = ("<|channel>thought", "<channel|>")
    tags = ("<|channel>", "<channel|>", START, END, QUOTE)
    opening = r"<\|tool_call> call:(?P<name>[^\s{}<>]{1,256})(?=\{)"
    trigger = r"<\|tool_call>"
    before_calls = ""

    def read(self, scanner: Scanner, opened: Match, tools: Mapping[str, Tool], out: Deltas) -> Reading[bool]:
        out.call(opened["name"])
        is_whole = yield from read_literal(scanner, out.arguments)
        yield from scanner.take(r" <tool_call\|>")
        return is_whole

    def write(self, calls: list[Call]) -> str:
        return "".join(f"{START}call:{name}{_written(arguments)}{END}" for name, arguments in calls)

    def calls_rules(self, several: bool) -> Iterator[str]:
        yield f'calls: ("{START}call:" call "{END}"){"+" if several else ""}'
        yield f"text[lazy]: /(?s:.*)/ {literal(QUOTE)}"
        yield f"quoted: {literal(QUOTE)} text"
        yield 'any_value: quoted | "[" (any_value ("," any_value)*)? "]" | "{" any_parameters "}" | any_scalar'
        yield r'NO_QUOTE: ~/(?s:.*)<\|"\|>(?s:.*)/'
        yield 'any_scalar: %json {"type": ["number", "boolean", "null"]}'
        yield "any_pair: /[a-zA-Z_][a-zA-Z0-9_.-]{0,63}:/ any_value"
        yield 'any_parameters: (any_pair ("," any_pair)*)?'

    def call_rules(self, rule: str, tool: Tool) -> Iterator[str]:
        yield f'{rule}: {literal(tool.name + "{")} {rule}_parameters "}}"'
        yield from parameter_rules(f"{rule}_parameters", tool, _pair_rules, ",")


def _written(value: Any) -> str:
    match value:
        case str():
            return f"{QUOTE}{value}{QUOTE}"
        case list():
            return f"[{','.join(map(_written, value))}]"
        case Mapping():
            return f"{{{','.join(f'{key}:{_written(value[key])}' for key in sorted(value, key=str.lower))}}}"
    return json.dumps(value)


def _pair_rules(rule: str, key: str, parts: list[Schema], tool: Tool) -> Iterator[str]:
    yield f"{rule}: {literal(key + ':')} {rule}_value"
    yield from _value_rules(f"{rule}_value", parts, tool)


def _value_rules(rule: str, parts: list[Schema], tool: Tool) -> Iterator[str]:
    """Strings, and plain lists of them, are in Gemma's own form. All else is JSON, which the reader takes too."""
    names = [f"{rule}_{index}" for index in range(len(parts))]
    yield f"{rule}: {' | '.join(names)}"
    for name, part in zip(names, parts, strict=True):
        items = branches(part.get("items"), tool.parameters)
        match part:
            case {"const": str(text)}:
                yield f"{name}: {literal(_written(text))}"
            case {"type": "string"} if "format" not in part and (text := limited_text(part, tool, "NO_QUOTE")):
                yield f"{name}: {literal(QUOTE)} {name}_text"
                yield f"{name}_text[lazy]: {text} {literal(QUOTE)}"
            case {"type": "string"} if "format" not in part:
                yield f"{name}: quoted"
            case {"type": "array"} if part.keys() <= _PLAIN_LIST and all(i.get("type") == "string" for i in items):
                yield f'{name}: "[" ({name}_item ("," {name}_item)*)? "]"'
                yield from _value_rules(f"{name}_item", items, tool)
            case _:
                yield f"{name}: {tool.value_rule(part)}"
