"""LFM2's calls, which are nearly Python. They are turned into JSON as they come."""

import json
from collections.abc import Callable, Iterator, Mapping

from bitlane.text.message import Deltas
from bitlane.text.schemas import Schema, literal
from bitlane.text.syntax.base import Call, Syntax, parameter_rules
from bitlane.text.syntax.literals import read_literal
from bitlane.text.syntax.scanner import Match, Reading, Scanner
from bitlane.text.tools import Tool

START, END = "<|tool_call_start|>", "<|tool_call_end|>"
END_TAG = r"<\|tool_call_end\|>"
KEY = r"""[^\s()[\]{}<>,'"=]{1,256}"""
NAME = rf"(?P<name>{KEY})\((?= (?:\)|{KEY} =))"

_KEY = rf" (?:, )?({KEY}) ="
_CALL_END, _NEXT_CALL = r" (?:, )?\)", rf" , {NAME}"
_LIST_END, _TAG = r" (?:, )?\]", f" {END_TAG}"
_AFTER_ARGUMENT = rf" (?:, {KEY} =|(?:, )?\) (?:, {KEY}\(|(?:, )?(?:\] )?(?:{END_TAG}|\Z)))"


class Pythonic(Syntax):
    """<|tool_call_start|>[f(k='v'), g()]<|tool_call_end|>"""

    opening = rf"<\|tool_call_start\|> (?:\[ )?{NAME}"
    trigger = r"<\|tool_call_start\|>"
    before_calls = ""

    def read(self, scanner: Scanner, opened: Match, tools: Mapping[str, Tool], out: Deltas) -> Reading[bool]:
        call: Match | None = opened
        while call:
            out.call(call["name"])
            if not (yield from _read_arguments(scanner, out.arguments)):
                return False
            call = yield from scanner.take(_NEXT_CALL)
        yield from scanner.take(_LIST_END)
        yield from scanner.take(_TAG)
        return True

    def write(self, calls: list[Call]) -> str:
        def written(name: str, arguments: Mapping[str, object]) -> str:
            pairs = (f"{key}={json.dumps(value, ensure_ascii=False)}" for key, value in arguments.items())
            return f"{name}({', '.join(pairs)})"

        return f"{START}[{', '.join(written(*call) for call in calls)}]{END}"

    def calls_rules(self, several: bool) -> Iterator[str]:
        more = '(", " call)*' if several else ""
        yield f'calls: "{START}[" call {more} "]{END}"'
        yield r"""QUOTED: /'([^'\\]|\\[nrt\\'"])*'/"""
        yield 'any_value: QUOTED | "True" | "False" | "None" | %json {}'
        yield "any_pair: /[a-zA-Z_][a-zA-Z0-9_]{0,63}=/ any_value"
        yield 'any_parameters: (any_pair (", " any_pair)*)?'

    def call_rules(self, rule: str, tool: Tool) -> Iterator[str]:
        yield f'{rule}: {literal(tool.name + "(")} {rule}_parameters ")"'
        yield from parameter_rules(f"{rule}_parameters", tool, _pair_rules, ", ")


def _read_arguments(scanner: Scanner, send: Callable[[str], None]) -> Reading[bool]:
    separator = ""
    send("{")
    while key := (yield from scanner.take(_KEY)):
        send(f"{separator}{literal(key[1])}: ")
        separator = ", "
        if not (yield from read_literal(scanner, send, _AFTER_ARGUMENT)):
            return False
    closed = yield from scanner.take(_CALL_END)
    send("}" if closed else "")
    return bool(closed)


def _pair_rules(rule: str, key: str, parts: list[Schema], tool: Tool) -> Iterator[str]:
    yield f"{rule}: {literal(key + '=')} ({' | '.join(_value_rule(part, tool) for part in parts)})"


def _value_rule(part: Schema, tool: Tool) -> str:
    """Any value may be JSON. Where the type is simple, it may be Python too."""
    match part:
        case {"const": str(text)} if "'" not in text and text.isprintable():
            python = literal(repr(text))
        case {"type": "string"} if not part.keys() & {"const", "pattern", "format", "minLength", "maxLength"}:
            python = "QUOTED"
        case {"type": "boolean"} if "const" not in part:
            python = '"True" | "False"'
        case {"type": "null"}:
            python = '"None"'
        case _:
            return tool.value_rule(part)
    return f"{python} | {tool.value_rule(part)}"
