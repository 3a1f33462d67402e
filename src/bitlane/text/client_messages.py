"""Messages as clients send them, checked and brought to one form."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from bitlane.errors import BitlaneError

Message = dict[str, Any]

RESULT_ROLES = ("tool", "ipython")
ROLES = ("system", "developer", "user", "assistant", *RESULT_ROLES)


def checked_messages(messages: object) -> list[Message]:
    """Each has its content as one string, no empty keys, and the arguments of its tool calls as mappings."""
    if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
        raise BitlaneError('messages must be a non-empty list, such as [{"role": "user", "content": "Hi"}]')
    return [_checked(plain_data(message), f"messages[{index}]") for index, message in enumerate(messages)]


def plain_data(value: Any, depth: int = 64) -> Any:
    """What JSON can hold. The objects of a client library become dicts, and anything else its text."""
    if not depth:
        raise BitlaneError("a message or tool is nested more than 64 deep, or holds itself; give plain JSON data")
    if value is None or isinstance(value, str | int | float):
        return value
    if isinstance(value, bytes | bytearray):
        raise BitlaneError(f"a message or tool holds the bytes {value!r:.40}; decode them to a str")
    if isinstance(value, Mapping):
        return {key if isinstance(key, str) else str(key): plain_data(item, depth - 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain_data(item, depth - 1) for item in value]
    if hasattr(value, "model_dump"):
        return plain_data(value.model_dump(), depth - 1)
    if hasattr(value, "tolist"):
        return plain_data(value.tolist(), depth - 1)
    return plain_data(vars(value), depth - 1) if getattr(value, "__dict__", None) else str(value)


def _checked(message: object, name: str) -> Message:
    if not isinstance(message, dict):
        raise BitlaneError(f'{name} is a {type(message).__name__}; give a dict with "role" and "content"')
    # Templates test whether a key is there, not whether it has a value.
    message = {key: value for key, value in message.items() if value is not None and (key, value) != ("tool_calls", [])}
    if "function_call" in message:  # OpenAI's older form of a call, whose result has the role "function"
        message.setdefault("tool_calls", [{"type": "function", "function": message.pop("function_call")}])
    if message.get("role") == "function":
        message["role"] = "tool"
    if (role := message.get("role")) not in ROLES:
        raise BitlaneError(f"{name} has the role {role!r:.40}; give one of {', '.join(ROLES)}")
    is_result = role in RESULT_ROLES
    content = message.get("content", "" if role == "assistant" or is_result or "tool_calls" in message else None)
    parts: list[Any] = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, dict) and isinstance(part.get("text"), str) for part in parts):
        if not is_result or any(isinstance(part, dict) and "type" in part for part in parts):
            raise BitlaneError(f'the "content" of {name} is not text; give a str, or a list of text parts')
        parts = [{"text": json.dumps(content, ensure_ascii=False)}]  # what a function returned
    calls = message.get("tool_calls", [])
    if not isinstance(calls, list) or not all(isinstance(call, dict) for call in calls):
        raise BitlaneError(f'the "tool_calls" of {name} are {calls!r:.40}; give a list of dicts')
    for call in calls:
        if "function" not in call and "name" in call:  # templates differ on where they look
            call["arguments"] = _as_mapping(call.get("arguments"))
            call |= {"type": "function", "function": {key: call[key] for key in ("name", "arguments")}}
    for function in functions_called(message):
        function["arguments"] = _as_mapping(function.get("arguments"))
    return {**message, "content": "".join(part["text"] for part in parts)}


def functions_called(message: Message) -> list[dict[str, Any]]:
    return [call["function"] for call in message.get("tool_calls", ()) if isinstance(call.get("function"), dict)]


def _as_mapping(arguments: Any) -> dict[str, Any]:
    """A model may have written anything, and that must not block each later turn."""
    with suppress(TypeError, ValueError, RecursionError, BitlaneError):
        parsed = plain_data(json.loads(arguments))
        json.dumps(parsed, ensure_ascii=False).encode()  # an escape may have been half a character
        arguments = parsed
    if isinstance(arguments, dict):
        return arguments
    return {} if arguments in (None, "") else {"arguments": arguments}
