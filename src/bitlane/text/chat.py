"""A conversation to token ids, through the Jinja template in the model's file."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any, Self

from bitlane.errors import BitlaneError
from bitlane.text.client_messages import Message, checked_messages, plain_data
from bitlane.text.fitting import Fitter
from bitlane.text.markers import TEMPLATE_KEY, THINKING_TAGS
from bitlane.text.sandbox import Sandbox
from bitlane.text.tokenizer import BREAK, Tokenizer

__all__ = ["TEMPLATE_KEY", "ChatTemplate"]

THINKING_SWITCH = "enable_thinking"
REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_OPENING, _CLOSING = THINKING_TAGS
_SPELLED_BREAK = repr(BREAK).strip("'")  # by a template that prints a dict, or JSON in ASCII
_CUT = "\udb7b"  # marks where the model is to go on. Like BREAK, it is in no valid text.


class ChatTemplate:
    def __init__(
        self, source: str, tokenizer: Tokenizer, source_for_tools: str | None = None, sandbox: Sandbox | None = None
    ) -> None:
        self._tokenizer, self._plain_source = tokenizer, source
        self.source = source_for_tools or source  # the one that knows tools
        self._sandbox = sandbox = sandbox or Sandbox()
        self._fixed = fixed = {
            "tools": None,
            "documents": None,
            "add_generation_prompt": True,
            "bos_token": tokenizer.spelling(tokenizer.bos_id),
            "eos_token": tokenizer.spelling(tokenizer.eos_id),
        }

        def render_trial(source: str, messages: list[Message]) -> str:
            return sandbox.render(source, fixed | {"messages": messages})

        self._fitters = {each: Fitter(each, partial(render_trial, each)) for each in (source, self.source)}

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], tokenizer: Tokenizer, sandbox: Sandbox | None = None) -> Self:
        source, for_tools = metadata.get(TEMPLATE_KEY), metadata.get(f"{TEMPLATE_KEY}.tool_use")
        if not source or not isinstance(source, str):
            raise BitlaneError(
                "the model has no chat template; give a plain prompt or --chat-template-file, or use an instruct model"
            )
        return cls(source, tokenizer, for_tools if isinstance(for_tools, str) else None, sandbox)

    def encode(
        self,
        messages: Sequence[Mapping[str, Any]],
        *,
        thinking: bool | None = None,
        tools: Sequence[Mapping[str, Any]] | None = None,
        variables: Mapping[str, Any] | None = None,
        limit: int | None = None,
    ) -> list[int]:
        """The prompt that asks for the assistant's next turn, or for the rest of a last one that has no tool calls.

        `thinking=None` leaves that to the template. `variables` are more of the template's, and `limit` is the context.
        """
        checked, variables = checked_messages(messages), self._checked_variables(variables, thinking, tools)
        source = self.source if variables["tools"] else self._plain_source
        fitted = self._fitters[source].fitted(checked)
        escaped = [self._escape_message(message) for message in fitted]
        if escaped[-1]["role"] == "assistant" and "tool_calls" not in escaped[-1]:
            prompt = self._continued(source, escaped, variables)
        else:
            prompt = self._new_turn(source, escaped, variables)
        if escaped != fitted or _SPELLED_BREAK in repr(variables):
            prompt = prompt.replace(_SPELLED_BREAK, BREAK)
        return self._tokenizer.encode_escaped(prompt, limit=limit)

    def _checked_variables(self, variables: object, thinking: object, tools: object) -> dict[str, Any]:
        if thinking is not None and not isinstance(thinking, bool):
            raise BitlaneError(f"thinking is {thinking!r:.40}; give True, False or None")
        if tools is not None and not isinstance(tools, list | tuple):
            raise BitlaneError(f"tools is {tools!r:.40}; give a list of tool definitions")
        if variables is not None and not isinstance(variables, Mapping):
            raise BitlaneError(f"the template's variables are {variables!r:.40}; give a dict")
        given = plain_data(variables or {})
        if taken := [name for name in given if name == "messages" or name in self._fixed]:
            raise BitlaneError(f"the template's variable {taken[0]} is Bitlane's to set; leave it out")
        given |= {"tools": plain_data(tools) or None} | ({} if thinking is None else {THINKING_SWITCH: thinking})
        return self._fixed | dict(self._escape(given))

    def _new_turn(self, source: str, messages: list[Message], variables: dict[str, Any]) -> str:
        prompt = self._sandbox.render(source, variables | {"messages": messages})
        always_thinks = _OPENING in source and THINKING_SWITCH not in source
        if variables.get(THINKING_SWITCH) is False and always_thinks:  # hand the model a thought that is already over
            return _before_thought(prompt) + f"{_OPENING}\n\n{_CLOSING}\n\n"
        return prompt

    def _continued(self, source: str, messages: list[Message], variables: dict[str, Any]) -> str:
        *earlier, last = messages
        content: str = last["content"]
        thought = next((last[key] for key in REASONING_KEYS if isinstance(last.get(key), str)), "")
        if not content and thought and _OPENING in source:
            content = f"{_OPENING}\n{thought}"
        if content.lstrip().startswith(_OPENING):  # templates rewrite or drop a thought, so it goes in past them
            opened = self._new_turn(source, earlier, variables | {THINKING_SWITCH: True})
            return _before_thought(opened) + content.lstrip()
        if content:
            marked = {"messages": [*earlier, last | {"content": content + _CUT}], "add_generation_prompt": False}
            prompt, is_marked, _ = self._sandbox.render(source, variables | marked).rpartition(_CUT)
            if is_marked:
                return prompt.replace(_CUT, "")
        return self._new_turn(source, earlier, variables) + content

    def _escape_message(self, message: Message) -> Message:
        content = self._tokenizer.escape(message["content"], is_reply=message["role"] == "assistant")
        return {**self._escape(message | {"content": ""}), "content": content}

    def _escape(self, value: Any) -> Any:
        """Only the template may write control tokens: every string of a message or a tool stays text."""
        if isinstance(value, str):
            return self._tokenizer.escape(value + ">")[:-1]  # a template may close a name so: <function=NAME>
        if isinstance(value, dict):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escape(item) for item in value]
        return value


def _before_thought(prompt: str) -> str:
    """Without the opening of a thought, if the prompt ends in one."""
    return prompt.removesuffix(f"{_OPENING}\n").removesuffix(_OPENING)
