"""Calls that are JSON objects: in tags, as Hermes, Qwen2.5 and Qwen3 write them, or bare, as Llama 3 does."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import ClassVar

from bitlane.text.message import Deltas
from bitlane.text.schemas import Schema, json_rule, moved
from bitlane.text.syntax.base import Call, Syntax, inside_string
from bitlane.text.syntax.scanner import Match, Reading, Scanner
from bitlane.text.tools import Tool, properties, required

KEY = '"(?:arguments|parameters)" : '
NAME = r'"name" : "(?P<name>[^"\\\n]{1,256})"'
STRING = r'"(?:[^"\\]|\\.)*+"'
OBJECT = rf'(?P<early>\{{(?:[^{{}}"]|{STRING}|(?&early))*+\}})'

_ARGUMENTS = rf" , {KEY}(?:(?P<object>\{{)|(?P<quoted>{STRING})|null)"
_STRUCTURE = r'[]["{}]| (?P<tag></tool_call>)'
_IN_STRING = r'\\.|["\x00-\x1f]'
_BRACE, _TAG = r" \}", " </tool_call>"
_PYTHON_TAG = r"(?:<\|python_tag\|> )?"
_CLOSERS = {"{": "}", "[": "]"}


class Hermes(Syntax):
    """<tool_call>\\n{"name": "f", "arguments": {"k": "v"}}\\n</tool_call>"""

    opening = rf"<tool_call> \{{ (?:{KEY}{OBJECT} , )?{NAME}"
    trigger = r"<tool_call> \{"
    key = "arguments"
    optional: ClassVar[Schema] = {}  # fields that may come before the name

    def read(self, scanner: Scanner, opened: Match, tools: Mapping[str, Tool], out: Deltas) -> Reading[bool]:
        out.call(opened["name"])
        found = yield from scanner.take(_ARGUMENTS)
        if found and found["object"]:
            if not (yield from read_object(scanner, out.arguments)):
                return False
        elif found and found["quoted"]:
            out.arguments(_unquoted(found["quoted"]))
        else:
            out.arguments(opened.groupdict().get("early") or "{}")
        closed = yield from scanner.take(_BRACE)
        yield from scanner.take(_TAG)
        return bool(found or closed)

    def write(self, calls: list[Call]) -> str:
        objects = (json.dumps({"name": name, self.key: arguments}, ensure_ascii=False) for name, arguments in calls)
        return "\n".join(text if self.bare else f"<tool_call>\n{text}\n</tool_call>" for text in objects)

    def calls_rules(self, several: bool) -> Iterator[str]:
        yield 'tagged: "<tool_call>" SPACE? call "\\n</tool_call>"'
        yield 'calls: tagged ("\\n" tagged)*' if several else "calls: tagged"

    def call_rules(self, rule: str, tool: Tool) -> Iterator[str]:
        fields = {"name": {"const": tool.name}, self.key: moved(closed_parameters(tool), f"/properties/{self.key}")}
        call = {"type": "object", "properties": self.optional | fields, "required": list(fields)}
        yield f"{rule}: {json_rule(call | {'additionalProperties': False}, exact=tool.strict)}"


class Llama3(Hermes):
    """{"name": "f", "parameters": {"k": "v"}}, often after <|python_tag|>"""

    opening = rf'{_PYTHON_TAG}\{{ (?:"type" : "function" , )?{NAME}(?= , {KEY})'
    trigger = rf'(?<=\A {_PYTHON_TAG})\{{(?:"type" : "function" , )?"name"'
    key = "parameters"
    optional: ClassVar[Schema] = {"type": {"const": "function"}}
    bare = True

    def calls_rules(self, several: bool) -> Iterator[str]:
        yield "calls: call"


def closed_parameters(tool: Tool) -> Schema:
    """If the schema lists its parameters itself, the model need not make up others."""
    schema = tool.parameters
    if schema.keys() & {"$ref", "allOf", "anyOf", "oneOf"} or not set(required(schema)) <= set(properties(schema)):
        return schema
    return {"additionalProperties": False} | schema


def read_object(scanner: Scanner, send: Callable[[str], None]) -> Reading[bool]:
    """Passes on the JSON after a brace. It mends raw newlines in strings, and brackets left open at the tag."""
    closers = ["}"]
    send("{")
    while closers:
        found = yield from scanner.until(_STRUCTURE, send)
        if not found:
            return False
        if found["tag"]:
            send("".join(reversed(closers)))
            break
        send(mark := found[0])
        if mark == '"':
            while (found := (yield from scanner.until(_IN_STRING, send))) and found[0] != '"':
                send(found[0] if found[0].startswith("\\") else inside_string(found[0]))
            send('"' if found else "")
        elif mark in _CLOSERS:
            closers.append(_CLOSERS[mark])
        else:
            closers.pop()
    return True


def _unquoted(string: str) -> str:
    """Arguments that the model wrote as a JSON string, as it saw clients do."""
    try:
        return str(json.loads(string, strict=False)).encode().decode()
    except ValueError:
        return string
