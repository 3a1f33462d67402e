"""A conversation to the prompt for the assistant's turn, in the way of the model's family."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from bitlane.text import old_calls
from bitlane.text.chat import REASONING_KEYS, THINKING_SWITCH, ChatTemplate
from bitlane.text.client_messages import Message, checked_messages
from bitlane.text.markers import THINKING_TAGS
from bitlane.text.parser import ReplyParser
from bitlane.text.sandbox import TemplateRefusal
from bitlane.text.syntax import Gemma, Harmony, Hermes, Syntax, Thought, syntax_of
from bitlane.text.tokenizer import Tokenizer
from bitlane.text.tools import Toolbox, simplified
from bitlane.text.turn import Turn

_TAIL_TOKENS = 32  # enough to spell a thought's tag and the whitespace after it
_HARMONY_EFFORTS = {"minimal": "low", "xhigh": "high", "max": "high"}  # it knows only low, medium and high


class Dialogue:
    """A model whose template shows no syntax that we read is taught Hermes's, in its system message."""

    def __init__(self, template: ChatTemplate, tokenizer: Tokenizer, syntax: Syntax | None) -> None:
        self._syntax, self._is_taught = syntax or Hermes(), syntax is None
        self._template, self._tokenizer = template, tokenizer.printing(*self._syntax.tags)

    def turn(self, messages: Sequence[Mapping[str, Any]], toolbox: Toolbox, **rendering: Any) -> Turn:
        """`rendering` is the options of `ChatTemplate.encode`, but for the tools."""
        checked = [_with_reasoning(message) for message in checked_messages(messages)]
        tools, shown = toolbox.definitions, self._with_old_calls(checked, bool(toolbox.definitions))
        if tools and self._is_taught:
            tools, shown = [], old_calls.taught(shown, tools)
        try:
            prompt = self._template.encode(shown, tools=tools or None, **rendering)
        except TemplateRefusal:  # one odd tool must not fail the request
            if not tools:
                raise
            prompt = self._template.encode(shown, tools=[*map(simplified, tools)], **rendering)
        return Turn(prompt, self._tokenizer, self._syntax, self._thought(checked[-1], prompt), toolbox)

    def _with_old_calls(self, messages: list[Message], has_tools: bool) -> list[Message]:
        if self._syntax.bare:
            return list(old_calls.one_a_message(messages))
        drops_calls = "tool_calls" not in self._template.source
        if self._is_taught and (has_tools or (drops_calls and any("tool_calls" in message for message in messages))):
            return list(old_calls.results_as_user(old_calls.in_content(messages, self._syntax)))
        return list(old_calls.in_content(messages, self._syntax)) if drops_calls else messages

    def _thought(self, last: Message, prompt: list[int]) -> Thought:
        opening, closing = self._syntax.thought_tags
        if closing not in self._template.source and opening not in self._template.source:
            return Thought.OVER
        if last["role"] == "assistant" and "tool_calls" not in last:  # the model goes on with it
            can_resume = self._syntax.thought_tags == THINKING_TAGS
            if content := last["content"].lstrip():
                is_open = can_resume and content.startswith(opening) and closing not in content
                return Thought.OPEN if is_open else Thought.OVER
            if can_resume and "reasoning_content" in last:
                return Thought.OPEN
        tail = b"".join(map(self._tokenizer.token_bytes, prompt[-_TAIL_TOKENS:])).decode(errors="replace").rstrip()
        return Thought.OPEN if tail.endswith(opening) else Thought.OVER if tail.endswith(closing) else Thought.POSSIBLE


class GemmaDialogue(Dialogue):
    """Its template puts a message's content after the results of its calls, and then ends the model's turn."""

    def _with_old_calls(self, messages: list[Message], has_tools: bool) -> list[Message]:
        messages = list(old_calls.orphans_as_user(messages))
        named = [{"name": "unknown"} | m if m["role"] == "tool" else m for m in messages]  # unless an id tells it
        return _without_content_beside_calls(named)


class HarmonyDialogue(Dialogue):
    """gpt-oss always thinks, and its template refuses much that clients send."""

    def turn(self, messages: Sequence[Mapping[str, Any]], toolbox: Toolbox, **rendering: Any) -> Turn:
        thinking, variables = rendering.get("thinking"), rendering.get("variables")
        if isinstance(variables, Mapping) and "reasoning_effort" in variables:
            effort = str(variables["reasoning_effort"])
            rendering["variables"] = {**variables, "reasoning_effort": _HARMONY_EFFORTS.get(effort, effort)}
        described = [each | {"function": {"description": ""} | each["function"]} for each in toolbox.definitions]
        toolbox = replace(toolbox, definitions=described)
        turn = super().turn(messages, toolbox, **rendering)
        wants_thought = (variables or {}).get(THINKING_SWITCH) if thinking is None else thinking
        if wants_thought is False and turn.thought is Thought.POSSIBLE:
            empty_thought = self._tokenizer.encode("".join(self._syntax.thought_tags), add_bos=False)
            return replace(turn, prompt=turn.prompt + empty_thought, thought=Thought.OVER)
        return turn

    def _with_old_calls(self, messages: list[Message], has_tools: bool) -> list[Message]:
        parsed = list(old_calls.orphans_as_user(map(self._parsed, messages)))
        return list(old_calls.one_a_message(_without_content_beside_calls(parsed)))

    def _parsed(self, message: Message) -> Message:
        """A program may pass a reply's text back as the content, tags and all."""
        if message["role"] != "assistant" or not message["content"].startswith("<|channel|>"):
            return message
        parser = ReplyParser(self._syntax, Thought.POSSIBLE, {})
        parser.push(message["content"], last=True)
        return _with_reasoning(message | parser.message)

    def _thought(self, last: Message, prompt: list[int]) -> Thought:
        is_continued = last["role"] == "assistant" and last["content"] and "tool_calls" not in last
        return Thought.OVER if is_continued else Thought.POSSIBLE


def dialogue_for(template: ChatTemplate, tokenizer: Tokenizer) -> Dialogue:
    syntax = syntax_of(template.source)
    kinds: dict[type, type[Dialogue]] = {Gemma: GemmaDialogue, Harmony: HarmonyDialogue}
    return kinds.get(type(syntax), Dialogue)(template, tokenizer, syntax)


def _without_content_beside_calls(messages: list[Message]) -> list[Message]:
    """Since the user last spoke, it joins the thought. Before that, templates drop thoughts, so it stays alone."""
    last_user = max((index for index, message in enumerate(messages) if message["role"] == "user"), default=-1)

    def fitted(index: int, message: Message) -> Message:
        if not (message["content"] and "tool_calls" in message):
            return message
        if index < last_user:
            return _with_reasoning(message | dict.fromkeys(REASONING_KEYS))
        thought = "\n\n".join(filter(None, (message.get("reasoning"), message["content"])))
        return message | {"content": ""} | dict.fromkeys(REASONING_KEYS, thought)

    return [fitted(index, message) for index, message in enumerate(messages)]


def _with_reasoning(message: Message) -> Message:
    """Under every key that some template reads it from, or, if there is none, under no key."""
    thought = next((message[key] for key in REASONING_KEYS if message.get(key) and isinstance(message[key], str)), "")
    rest = {key: value for key, value in message.items() if key not in REASONING_KEYS}
    return rest | dict.fromkeys(REASONING_KEYS if thought else (), thought)
