"""Fitting a conversation to a template that would refuse or drop some of it. Trial conversations show what it takes."""

import functools
import hashlib
import json
import re
from collections.abc import Callable
from itertools import takewhile

from bitlane.text.client_messages import RESULT_ROLES, Message, functions_called
from bitlane.text.sandbox import TemplateRefusal

_CALL_ID = "call12345"  # Mistral's templates want nine letters and digits
_INSTRUCTIONS = ("system", "developer")


class Fitter:
    def __init__(self, source: str, render: Callable[[list[Message]], str]) -> None:
        self._knows_developer = bool(re.search("['\"]developer['\"]", source))
        self._trial = functools.cache(functools.partial(_trial, render))

    def fitted(self, messages: list[Message]) -> list[Message]:
        """The same texts in the same order. A conversation that the template takes whole stays as it is."""
        self._fit_ids(messages)
        self._fit_arguments(messages)
        leading = list(takewhile(lambda message: message["role"] in _INSTRUCTIONS, messages))
        rest = messages[len(leading) :]
        roles = [message["role"] for message in leading]
        if len(leading) > 1 and ("developer" in roles or self._loses("system", "system", "user")):
            leading = [_joined(leading)]
        # Mistral's templates put the system message in the last turn, if that is a user's.
        ending = () if messages[-1]["role"] == "user" else ("assistant",)
        turns: list[list[Message]] = []
        was_recast = False
        for index, message in enumerate([*leading, *rest]):
            role = message["role"]
            if role == "developer" and not (self._knows_developer and not self._loses("developer", "user")):
                role = "system"
            if role in _INSTRUCTIONS:
                before = (*["system"][: len(leading)], "user", "assistant")
                is_recast = self._loses(*((role, "user", *ending) if index < len(leading) else (*before, role, "user")))
            else:
                is_recast = role in RESULT_ROLES and self._drops_results(role)
            message = {**message, "role": "user" if is_recast else role}
            opens = index == len(leading) and not was_recast
            if opens and role == "assistant" and self._loses("assistant", "user"):  # a greeting
                turns.append([{"role": "user", "content": ""}])
            leads_question = was_recast and index <= len(leading) and message["role"] == "user"
            if leads_question or (turns and self._must_join(turns[-1], message["role"])):
                turns[-1].append(message)
            else:
                turns.append([message])
            was_recast = is_recast
        return [*map(_joined, turns)]

    def _must_join(self, turn: list[Message], role: str) -> bool:
        """Some templates want the user and the assistant to speak by turns, and a result to be answered."""
        match turn[0]["role"], role:
            case "user", "user":
                return self._loses("user", "user")
            case "assistant", "assistant":
                return "tool_calls" not in turn[-1] and self._loses("user", "assistant", "assistant", "user")
            case "tool", "user":
                return self._trial("user", "call", "tool", "user") is None and bool(self._trial("user", "call", "tool"))
        return False

    def _fit_ids(self, messages: list[Message]) -> None:
        """Where a template takes only ids of one length, a digest stands for any other."""
        places = [(call, "id") for message in messages for call in message.get("tool_calls", ())]
        if places and self._trial("user", "call with a long id") is None and self._trial("user", "call"):
            for holder, key in (*places, *((m, "tool_call_id") for m in messages if m["role"] in RESULT_ROLES)):
                given = str(holder.get(key))
                fits = len(given) == len(_CALL_ID) and given.isalnum()
                holder[key] = given if fits else hashlib.sha256(ascii(given).encode()).hexdigest()[: len(_CALL_ID)]

    def _fit_arguments(self, messages: list[Message]) -> None:
        """A few templates paste the arguments in as they are, and so want JSON text."""
        functions = [function for message in messages for function in functions_called(message)]
        if not functions or "{'key'" not in (self._trial("user", "call", "tool") or "{'key'"):
            return
        if '{"key"' in (self._trial("user", "call as text", "tool") or ""):
            for function in functions:
                function["arguments"] = json.dumps(function["arguments"], ensure_ascii=False)

    def _loses(self, *roles: str) -> bool:
        """False for a template that loses even a lone question, as nothing can be learnt from that one."""
        return not _has_all(self._trial(*roles), len(roles)) and _has_all(self._trial("user"), 1)

    def _drops_results(self, role: str) -> bool:
        """A template that refuses the trial may only want its tools, and will say so itself."""
        prompt = self._trial("user", "call", role)
        return prompt is not None and _text(0) in prompt and _text(2) not in prompt


def _trial(render: Callable[[list[Message]], str], *roles: str) -> str | None:
    """The prompt for one message in each role, or None if it is refused."""

    def message(index: int, role: str) -> Message:
        if role.startswith("call"):
            function = {"name": "f", "arguments": '{"key": 1}' if role == "call as text" else {"key": 1}}
            call = {"id": _CALL_ID * (1 + role.endswith("long id")), "type": "function", "function": function}
            return {"role": "assistant", "content": "", "tool_calls": [call]}
        more = {"tool_call_id": _CALL_ID, "name": "f"} if role in RESULT_ROLES else {}
        return {"role": role, "content": _text(index), **more}

    try:
        return render([message(index, role) for index, role in enumerate(roles)])
    except TemplateRefusal:
        return None


def _text(index: int) -> str:
    return f"Trial{index}text"


def _has_all(prompt: str | None, count: int) -> bool:
    return prompt is not None and all(_text(index) in prompt for index in range(count))


def _joined(messages: list[Message]) -> Message:
    return messages[-1] | messages[0] | {"content": "\n\n".join(filter(None, (m["content"] for m in messages)))}
