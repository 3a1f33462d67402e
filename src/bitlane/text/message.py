"""The assistant's message, as the deltas of a stream and as a whole."""

import secrets
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple


class Delta(NamedTuple):
    """More of a message. A "call" has the tool's name and an id, and the "arguments" after it join to its JSON."""

    kind: Literal["reasoning", "content", "call", "arguments"]
    text: str
    id: str = ""


class Deltas(list[Delta]):
    """Collects deltas, with no empty one, and joins neighbours of one kind."""

    def reasoning(self, text: str) -> None:
        self.add(Delta("reasoning", text))

    def content(self, text: str) -> None:
        self.add(Delta("content", text))

    def call(self, name: str) -> None:
        self.add(Delta("call", name, f"call_{secrets.token_hex(12)}"))

    def arguments(self, text: str) -> None:
        self.add(Delta("arguments", text))

    def add(self, delta: Delta) -> None:
        if self and self[-1].kind == delta.kind != "call":
            self[-1] = Delta(delta.kind, self[-1].text + delta.text)
        elif delta.text:
            self.append(delta)


def assemble(deltas: Iterable[Delta]) -> dict[str, Any]:
    """The message in OpenAI's shape, without the keys that would be empty."""
    texts = {"content": "", "reasoning": ""}
    calls: list[dict[str, Any]] = []
    for kind, text, id in deltas:
        if kind == "call":
            calls.append({"id": id, "type": "function", "function": {"name": text, "arguments": ""}})
        elif kind == "arguments":
            calls[-1]["function"]["arguments"] += text
        else:
            texts[kind] += text
    extras = {"reasoning_content": texts["reasoning"], "tool_calls": calls}
    return {"role": "assistant", "content": texts["content"]} | {key: value for key, value in extras.items() if value}
