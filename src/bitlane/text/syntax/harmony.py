"""gpt-oss's replies, which are a row of messages. Each has a header that makes it a thought, content or a call."""

import json
from collections.abc import Iterator, Mapping

from bitlane.text.message import Deltas
from bitlane.text.schemas import json_rule, literal
from bitlane.text.syntax.base import Call, Syntax, Thought
from bitlane.text.syntax.json_calls import closed_parameters, read_object
from bitlane.text.syntax.scanner import Match, Reading, Scanner
from bitlane.text.tools import Tool

_RECIPIENT = r"to=(?:functions\.)?(?P<name>[^\s<]{1,256})"
_CHANNEL = r"<\|channel\|> (?P<channel>analysis|commentary|final)"
_FORMAT = r"(?:(?:<\|constrain\|>|<\|channel\|>)? (?i:json|code|commentary) ){0,2}(?:<\|constrain\|>)?"
_HEADER = rf" (?:{_RECIPIENT} )?{_CHANNEL} (?:{_RECIPIENT} )?{_FORMAT} <\|message\|>"
_END, _START = r" <\|end\|>", r" <\|start\|> assistant"


class Harmony(Syntax):
    """<|channel|>commentary to=functions.f <|constrain|>json<|message|>{"k": "v"}, and then the end token <|call|>"""

    thought_tags = ("<|channel|>analysis<|message|>", "<|end|><|start|>assistant")
    tags = ("<|start|>", "<|channel|>", "<|constrain|>", "<|message|>", "<|end|>")
    opening = _HEADER
    trigger = r"(?:<\|channel\|>(?:analysis|commentary)\x20|(?<=\A|<\|start\|>assistant)\x20)to="
    before_calls = thought_tags[1]
    before_answer = "<|channel|>final<|message|>"

    def read_reply(
        self, scanner: Scanner, thought: Thought, tools: Mapping[str, Tool], out: Deltas
    ) -> Reading[list[bool]]:
        whole, send = [], out.reasoning if thought is Thought.OPEN else out.content
        while True:
            header = yield from scanner.take(_HEADER)
            if header and header["name"] and tools:
                whole.append((yield from self.read(scanner, header, tools, out)))
            elif header and header["name"]:
                out.content(header[0])
            elif header and header["channel"] == "analysis":
                send = out.reasoning
            if not (yield from scanner.until(_END, send)):
                return whole
            send = out.content
            yield from scanner.take(_START)

    def read(self, scanner: Scanner, opened: Match, tools: Mapping[str, Tool], out: Deltas) -> Reading[bool]:
        out.call(opened["name"])
        if (yield from scanner.take(r" \{")):
            return (yield from read_object(scanner, out.arguments))
        out.arguments("{}")
        return bool((yield from scanner.take(r" \Z")))

    def write(self, calls: list[Call]) -> str:
        return self.before_calls.join(
            f"<|channel|>commentary to=functions.{name} <|constrain|>json<|message|>"
            + json.dumps(arguments, ensure_ascii=False)
            for name, arguments in calls
        )

    def calls_rules(self, several: bool) -> Iterator[str]:
        yield "calls: call"
        yield 'channel: "<|channel|>" ("commentary" | "analysis")'
        yield 'format: (" <|constrain|>json" | "<|constrain|>json" | " json")? "<|message|>"'

    def call_rules(self, rule: str, tool: Tool) -> Iterator[str]:
        recipient = literal(f" to=functions.{tool.name}")
        arguments = json_rule(closed_parameters(tool), exact=tool.strict)
        yield f"{rule}: (channel {recipient} | {recipient} channel) format {arguments}"
