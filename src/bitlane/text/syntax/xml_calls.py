"""Qwen3.5's calls, in which a string is raw text and only the tool's schema tells it from a number."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from bitlane.text.message import Deltas
from bitlane.text.schemas import JSON_TYPES, Schema, literal
from bitlane.text.syntax.base import PYTHON_WORDS, Call, Syntax, inside_string, limited_text, parameter_rules
from bitlane.text.syntax.scanner import Match, Reading, Scanner
from bitlane.text.tools import Tool

_PARAMETER, _NEWLINE = r" <parameter=([^<>\n]{1,256})>", r"\n"
# A value may hold the closing tag, so that counts only before another tag.
_VALUE_END = r"\n?</parameter>(?= (?:<parameter=|</function>|</tool_call>|\Z))"
_FUNCTION_END, _CALL_END = " </function>", " </tool_call>"
_END = "\n</parameter>\n"


class Xml(Syntax):
    """<tool_call>\\n<function=f>\\n<parameter=k>\\nv\\n</parameter>\\n</function>\\n</tool_call>"""

    opening = r"<tool_call> <function=(?P<name>[^<>\n]{1,256})>"
    trigger = "<tool_call> <function"

    def read(self, scanner: Scanner, opened: Match, tools: Mapping[str, Tool], out: Deltas) -> Reading[bool]:
        tool, separator = tools.get(opened["name"]), ""
        out.call(opened["name"])
        out.arguments("{")
        while parameter := (yield from scanner.take(_PARAMETER)):
            out.arguments(f"{separator}{literal(parameter[1])}: ")
            separator = ", "
            if not (yield from _read_value(scanner, tool.alternatives(parameter[1]) if tool else [], out)):
                return False
        closed = [(yield from scanner.take(_FUNCTION_END)), (yield from scanner.take(_CALL_END))]
        out.arguments("}")
        return any(closed)

    def write(self, calls: list[Call]) -> str:
        def parameter(key: str, value: Any) -> str:
            text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
            return f"<parameter={key}>\n{text}\n</parameter>\n"

        return "\n".join(
            f"<tool_call>\n<function={name}>\n{''.join(map(parameter, arguments, arguments.values()))}"
            "</function>\n</tool_call>"
            for name, arguments in calls
        )

    def calls_rules(self, several: bool) -> Iterator[str]:
        yield 'tagged: "<tool_call>" SPACE? "<function=" call "</function>\\n</tool_call>"'
        yield 'calls: tagged ("\\n" tagged)*' if several else "calls: tagged"
        yield 'text[lazy]: /(?s:.*)/ "</parameter>\\n"'
        yield 'any_parameters: ("<parameter=" /[^<>\\n]{1,64}/ ">\\n" text)*'
        yield "NO_END: ~/(?s:.*)<\\/parameter>(?s:.*)/"

    def call_rules(self, rule: str, tool: Tool) -> Iterator[str]:
        yield f'{rule}: {literal(tool.name + ">")} "\\n" {rule}_parameters'
        yield from parameter_rules(f"{rule}_parameters", tool, _pair_rules)


def _read_value(scanner: Scanner, parts: list[Schema], out: Deltas) -> Reading[bool]:
    """The value loses one newline on each side, and no more. A string goes out as it comes."""
    if (yield from scanner.take(_VALUE_END)):
        out.arguments(_as_json("", parts))
        return True
    yield from scanner.take(_NEWLINE)
    if parts and all(part["type"] == "string" for part in parts):
        out.arguments('"')
        ended = yield from scanner.until(_VALUE_END, lambda text: out.arguments(inside_string(text)))
        out.arguments('"' if ended else "")
    else:
        pieces: list[str] = []
        ended = yield from scanner.until(_VALUE_END, pieces.append)
        out.arguments(_as_json("".join(pieces), parts))
    return bool(ended)


def _as_json(text: str, parts: list[Schema]) -> str:
    """What is no JSON, or no JSON of a type that the schema offers beside a string, is a string."""
    bare = PYTHON_WORDS.get(text.strip(), text.strip(" \t\r\n"))
    try:
        kind = JSON_TYPES[type(json.loads(bare, parse_constant=int))]  # `int` refuses NaN and Infinity
    except (ValueError, RecursionError):
        return literal(text)
    types = {str(part["type"]) for part in parts}
    fits = kind != "string" and (kind in types or (kind == "integer" and "number" in types))
    is_listed = any(part.get("const") == text for part in parts)
    return bare if "string" not in types or (fits and not is_listed) else literal(text)


def _pair_rules(rule: str, key: str, parts: list[Schema], tool: Tool) -> Iterator[str]:
    values = [f"{rule}_{index}" for index in range(len(parts))]
    yield f'{rule}: "<parameter=" {literal(key + ">")} "\\n" ({" | ".join(values)})'
    yield from (_value_rule(value, part, tool) for value, part in zip(values, parts, strict=True))


def _value_rule(rule: str, part: Schema, tool: Tool) -> str:
    """Lark for a value of one type, with its closing tag."""
    match part:
        case {"const": str(text)}:
            return f"{rule}: {literal(text + _END)}"
        case {"type": "string"} if text := limited_text(part, tool, "NO_END"):
            return f"{rule}[lazy]: {text} {literal(_END)}"
        case {"type": "string"}:
            return f"{rule}: text"
        case {"type": "boolean"} if "const" not in part:
            return f'{rule}: ("true" | "false" | "True" | "False") {literal(_END)}'
    return f"{rule}: {tool.value_rule(part)} {literal(_END)}"
