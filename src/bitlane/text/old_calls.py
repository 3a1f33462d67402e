"""A conversation's tool calls and results, rewritten for templates that cannot show them as they are."""

import json
from collections.abc import Iterable, Iterator
from itertools import groupby, takewhile
from typing import Any

from bitlane.text.client_messages import RESULT_ROLES, Message
from bitlane.text.syntax import Syntax

_LESSON = """You can call these tools:
{tools}

To call one, answer with its name and arguments, in this form:
<tool_call>
{{"name": "the tool's name", "arguments": {{"parameter": "value"}}}}
</tool_call>
The result will come back between <tool_response> tags."""


def taught(messages: list[Message], tools: list[dict[str, Any]]) -> list[Message]:
    """With a system message that lists the tools, and says how to call them."""
    lesson = _LESSON.format(tools="\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools))
    first, *rest = messages
    if first["role"] in ("system", "developer"):
        return [first | {"content": f"{first['content']}\n\n{lesson}"}, *rest]
    return [{"role": "system", "content": lesson}, *messages]


def in_content(messages: Iterable[Message], syntax: Syntax) -> Iterator[Message]:
    for message in messages:
        if functions := [_function(call) for call in message.get("tool_calls", ())]:
            calls = syntax.write([(str(each.get("name")), each.get("arguments", {})) for each in functions])
            content = syntax.before_calls.join(filter(None, (message["content"], calls)))
            message = {key: value for key, value in message.items() if key != "tool_calls"} | {"content": content}
        yield message


def results_as_user(messages: Iterable[Message]) -> Iterator[Message]:
    for are_results, run in groupby(messages, _is_result):
        if are_results:
            results = (f"<tool_response>\n{message['content']}\n</tool_response>" for message in run)
            yield {"role": "user", "content": "\n".join(results)}
        else:
            yield from run


def orphans_as_user(messages: Iterable[Message]) -> Iterator[Message]:
    """A client that shortens its history may keep a result and drop its call."""
    follows_call = False
    for message in messages:
        follows_call = follows_call if _is_result(message) else "tool_calls" in message
        yield from [message] if follows_call else results_as_user([message])


def one_a_message(messages: list[Message]) -> Iterator[Message]:
    """Each call is followed by its result."""
    place = 0
    while place < len(messages):
        message, place = messages[place], place + 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        results = list(takewhile(_is_result, (messages[index] for index in range(place, len(messages)))))
        place += len(results)
        order = {str(call.get("id")): index for index, call in enumerate(calls)}
        results.sort(key=lambda result: order.get(str(result.get("tool_call_id")), len(calls)))
        for index, call in enumerate(calls):
            yield ({"role": "assistant", "content": ""} if index else message) | {"tool_calls": [call]}
            yield from results[index : index + 1]
        yield from results[len(calls) :]


def _function(call: dict[str, Any]) -> dict[str, Any]:
    function = call.get("function")
    return function if isinstance(function, dict) else call


def _is_result(message: Message) -> bool:
    return message["role"] in RESULT_ROLES
