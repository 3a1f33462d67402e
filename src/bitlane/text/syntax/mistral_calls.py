"""The calls of Ministral 3 and Devstral: a name and a JSON object, each after a token of its own."""

import json
from collections.abc import Iterator, Mapping

from bitlane.text.message import Deltas
from bitlane.text.schemas import json_rule, literal
from bitlane.text.syntax.base import Call, Syntax
from bitlane.text.syntax.json_calls import closed_parameters, read_object
from bitlane.text.syntax.scanner import Match, Reading, Scanner
from bitlane.text.tools import Tool

START, ID, ARGUMENTS = "[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"
_OWN_ID = "[a-zA-Z0-9]{9}"  # which Mistral Small 3.2 makes up; clients get ours


class Mistral(Syntax):
    """[TOOL_CALLS]f[ARGS]{"k": "v"}"""

    thought_tags = ("[THINK]", "[/THINK]")
    tags = (START, ID, ARGUMENTS)
    opening = rf"\[TOOL_CALLS] (?P<name>[^\s\[\]]{{1,256}})(?:\[CALL_ID]{_OWN_ID})?\[ARGS] \{{"
    trigger = r"\[TOOL_CALLS]"
    before_calls = ""

    def read(self, scanner: Scanner, opened: Match, tools: Mapping[str, Tool], out: Deltas) -> Reading[bool]:
        out.call(opened["name"])
        return (yield from read_object(scanner, out.arguments))

    def write(self, calls: list[Call]) -> str:
        return "".join(f"{START}{name}{ARGUMENTS}{json.dumps(given, ensure_ascii=False)}" for name, given in calls)

    def calls_rules(self, several: bool) -> Iterator[str]:
        yield f'calls: ("{START}" call){"+" if several else ""}'
        yield f'before_arguments: ("{ID}" /{_OWN_ID}/)? "{ARGUMENTS}"'

    def call_rules(self, rule: str, tool: Tool) -> Iterator[str]:
        arguments = json_rule({"type": "object"} | closed_parameters(tool), exact=tool.strict)
        yield f"{rule}: {literal(tool.name)} before_arguments {arguments}"
