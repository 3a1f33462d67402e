"""A conversation to token ids, through the Jinja template in the model's file."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn, Self

from jinja2 import nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from bitlane.errors import BitlaneError
from bitlane.text.tokenizer import THINKING_TAGS, Tokenizer

TEMPLATE_KEY = "tokenizer.chat_template"
THINKING_SWITCH = "enable_thinking"
ROLES = ("system", "developer", "user", "assistant", "tool", "ipython")


class ChatTemplate:
    def __init__(self, source: str, tokenizer: Tokenizer) -> None:
        self._tokenizer = tokenizer
        self._always_thinks = THINKING_TAGS[0] in source and THINKING_SWITCH not in source
        try:
            self._template = _sandbox().from_string(source)
        except Exception as error:
            raise _unusable(error) from error

    @classmethod
    def from_metadata(cls, metadata: Mapping[str, Any], tokenizer: Tokenizer) -> Self:
        source = metadata.get(TEMPLATE_KEY)
        if not source or not isinstance(source, str):
            raise BitlaneError("the model has no chat template; give it a plain prompt, or use an instruct model")
        return cls(source, tokenizer)

    def encode(self, messages: Sequence[Mapping[str, Any]], *, thinking: bool | None = None) -> list[int]:
        """The prompt that asks for the assistant's next turn. `thinking=None` leaves that to the template."""
        if isinstance(messages, str | bytes) or not isinstance(messages, Sequence) or not messages:
            raise BitlaneError('messages must be a non-empty list, such as [{"role": "user", "content": "Hi"}]')
        if thinking is not None and not isinstance(thinking, bool):
            raise BitlaneError(f"thinking is {thinking!r}; give True, False or None")
        escaped = [self._escape(_checked(message, index)) for index, message in enumerate(messages)]
        return self._tokenizer.encode_escaped(self._render(escaped, thinking))

    def _render(self, messages: list[Any], thinking: bool | None) -> str:
        tokenizer = self._tokenizer
        try:
            prompt = self._template.render(
                messages=messages,
                tools=None,
                documents=None,
                add_generation_prompt=True,
                bos_token=tokenizer.spelling(tokenizer.bos_id),
                eos_token=tokenizer.spelling(tokenizer.eos_id),
                **({} if thinking is None else {THINKING_SWITCH: thinking}),
            )
        except BitlaneError:
            raise
        except Exception as error:  # a template is a program, and can fail in any way
            raise _unusable(error) from error
        if thinking is False and self._always_thinks:  # hand the model a thought that is already over
            opening, closing = THINKING_TAGS
            return prompt.removesuffix(f"{opening}\n").removesuffix(opening) + f"{opening}\n\n{closing}\n\n"
        return prompt

    def _escape(self, value: Any) -> Any:
        """Only the template may write control tokens: every string of a message stays text."""
        if isinstance(value, str):
            return self._tokenizer.escape(value)
        if isinstance(value, Mapping):
            return {self._escape(key): self._escape(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escape(item) for item in value]
        return value


def _checked(message: object, index: int) -> dict[str, Any]:
    """The message with its content as one string."""
    if not isinstance(message, Mapping):
        raise BitlaneError(f'messages[{index}] is a {type(message).__name__}; give a dict with "role" and "content"')
    role, content = message.get("role"), message.get("content")
    if role not in ROLES:
        raise BitlaneError(f"messages[{index}] has the role {role!r}; give one of {', '.join(ROLES)}")
    if content is None and message.get("tool_calls"):
        content = ""
    parts: list[Any] = content if isinstance(content, list) else [{"text": content}]
    if not all(isinstance(part, Mapping) and isinstance(part.get("text"), str) for part in parts):
        raise BitlaneError(f'the "content" of messages[{index}] is not text; give a str, or a list of text parts')
    return {**message, "content": "".join(part["text"] for part in parts)}


class _GenerationTag(Extension):
    """{% generation %} marks the assistant's words for training. Here it only has to render them."""

    tags = {"generation"}  # noqa: RUF012, as Extension declares it

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _sandbox() -> ImmutableSandboxedEnvironment:
    """The dialect of transformers, for which templates are written."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    sandbox.globals["raise_exception"] = _refuse
    return sandbox


def _refuse(reason: object) -> NoReturn:
    raise BitlaneError(f"the model's chat template refuses these messages: {str(reason)!r}; change them to suit")


def _unusable(error: Exception) -> BitlaneError:
    return BitlaneError(f"the model's chat template fails: {str(error)!r}; give a plain prompt, or get a newer file")
