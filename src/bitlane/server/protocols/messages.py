"""Anthropic's /v1/messages."""

import json
from collections.abc import Iterator
from typing import Any, ClassVar, Literal

from bitlane.engine import Model, Update, Usage
from bitlane.server.errors import ApiError, unsupported
from bitlane.server.job import Job
from bitlane.server.protocols.base import (
    Conversation,
    Count,
    Effort,
    Fields,
    Objects,
    Query,
    Served,
    Stops,
    Writer,
    first,
    function_call,
    function_tool,
    parse_arguments,
    schema_of,
    text_of,
)
from bitlane.server.settings import ServerSettings
from bitlane.server.wire import Event, Json

# Claude Code's first system block. It changes with every request, and would spoil the cache.
BILLING_HEADER = "x-anthropic-billing-header:"
SIGNATURE = "unsigned"  # clients need one, and nothing checks it
OMITTED = "omitted:"  # a thought that is not shown follows this in its signature, so that it comes back
STOP_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}


class Thinking(Fields):
    type: Literal["enabled", "disabled", "adaptive", "between_tools"]
    budget_tokens: Count | None = None
    display: str | None = None


class ContextManagement(Fields):
    edits: Objects | None = None


class OutputConfig(Fields):
    effort: Effort | None = None
    format: Json | None = None


class ToolChoice(Fields):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str | None = None
    disable_parallel_tool_use: bool | None = None


class MessagesRequest(Conversation):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = dict.fromkeys(
        ("container", "mcp_servers", "compaction", "thread"), ([],)
    )

    messages: Objects
    system: Any = None
    max_tokens: Count
    stop_sequences: Stops | None = None
    tools: Objects | None = None
    tool_choice: ToolChoice = ToolChoice()
    thinking: Thinking | None = None
    output_config: OutputConfig = OutputConfig()
    output_format: Json | None = None
    context_management: ContextManagement = ContextManagement()

    def job(self) -> Job:
        # Claude Code always asks about old thoughts. The model's template decides those.
        if not all(str(edit.get("type")).startswith("clear_thinking") for edit in self.context_management.edits or ()):
            raise unsupported("context_management", "shorten the messages in the client")
        system = _system_text(self.system)
        messages = [{"role": "system", "content": system}] if system and self.messages else []
        for index, message in enumerate(self.messages):
            messages += _messages(message, f"messages.{index}")
        choice, thinking = self.tool_choice, self.thinking
        named = {"type": "function", "function": {"name": choice.name}}
        options = {
            **self.sampling(),
            **self.reasoning_options(
                self.output_config.effort,
                None if thinking is None else thinking.type != "disabled",
                None if thinking is None else thinking.budget_tokens,
            ),
            "max_tokens": self.max_tokens,
            "stop": self.stop_sequences,
            "schema": schema_of(first(self.output_config.format, self.output_format), "output_config.format"),
            "tools": [_tool(tool, f"tools.{index}") for index, tool in enumerate(self.tools or ())],
            "tool_choice": {"any": "required", "tool": named}.get(choice.type, choice.type),
            "parallel_tool_calls": not choice.disable_parallel_tool_use,
        }
        return Job(messages=messages, options=options, ignore_eos=self.ignore_eos)

    def writer(self, served: Served) -> "MessagesWriter":
        return MessagesWriter(self, served)


class CountRequest(MessagesRequest, Query):
    max_tokens: Count = 0

    def answer(self, model: Model, settings: ServerSettings) -> Json:
        return {"input_tokens": self.job().count_tokens(model, settings)}


def _system_text(system: Any) -> str:
    """The header is a line, which a proxy may have joined to the rest."""
    blocks = [[block] for block in system] if isinstance(system, list) else [system]
    texts = [text_of(block, "system") for block in blocks]
    return "".join(text.partition("\n")[2] if text.startswith(BILLING_HEADER) else text for text in texts)


def _messages(message: Json, param: str) -> Iterator[Json]:
    """Each tool result is a message of its own, before the rest."""
    role, content = message.get("role"), message.get("content")
    if role not in ("user", "assistant", "system"):
        raise ApiError(f"{param}.role is {role!r:.40}; give user or assistant", f"{param}.role")
    if not isinstance(content, list):
        yield {"role": role, "content": text_of(content, f"{param}.content")}
        return
    parts, calls, reasoning = [], [], ""
    for index, block in enumerate(content):
        match block:
            case {"type": "thinking", "signature": str(signature)} if signature.startswith(OMITTED):
                reasoning += signature.removeprefix(OMITTED)
            case {"type": "thinking", "thinking": str(text)}:
                reasoning += text
            case {"type": "redacted_thinking"}:
                pass
            case {"type": "tool_use", "name": str(name)}:
                calls.append(function_call(block.get("id"), name, block.get("input") or {}))
            case {"type": "tool_result"}:
                text = text_of(block.get("content"), f"{param}.content.{index}.content")
                text = f"Error: {text}" if block.get("is_error") else text
                yield {"role": "tool", "tool_call_id": block.get("tool_use_id"), "content": text}
            case _:
                parts.append(block)
    if parts or role == "assistant" or not content:
        text = text_of(parts, f"{param}.content")
        yield {"role": role, "content": text, "reasoning_content": reasoning, "tool_calls": calls}


def _tool(tool: Json, param: str) -> Json:
    if tool.get("type") not in (None, "custom"):
        raise unsupported(f"{param}.type", f"{tool['type']!r:.40} is Anthropic's own, so give an input_schema instead")
    match tool:
        case {"name": str(name), "input_schema": dict(schema)}:
            description = tool.get("description")
            if examples := tool.get("input_examples"):
                description = (
                    f"{description or ''}\n\nExamples of its input: {json.dumps(examples, ensure_ascii=False)}"
                )
            return function_tool(name, description, schema, tool.get("strict"))
    raise ApiError(f"{param} is not a tool; give it a name and an input_schema", param)


class MessagesWriter(Writer[MessagesRequest]):
    id_prefix = "msg_"

    def __init__(self, request: MessagesRequest, served: Served) -> None:
        super().__init__(request, served)
        self._blocks: list[Json] = []
        self._started = False
        self._omits_thoughts = request.thinking is not None and request.thinking.display == "omitted"

    def update(self, index: int, update: Update) -> Iterator[Event]:
        if not self._started:  # only now is it known how much of the prompt was cached
            self._started = True
            message = self._message([], _usage(update.usage), stop_reason=None, stop_sequence=None)
            yield {"type": "message_start", "message": message}
        for kind, text, id in update.deltas:
            match kind:
                case "call":
                    yield from self._open({"type": "tool_use", "id": id, "name": text, "input": {}})
                    self._blocks[-1]["input"] = ""
                case "arguments":
                    self._blocks[-1]["input"] += text
                    yield self._delta(type="input_json_delta", partial_json=text)
                case _:
                    name = "text" if kind == "content" else "thinking"
                    if not self._blocks or self._blocks[-1]["type"] != name:
                        yield from self._open({"type": name, name: ""} | ({} if name == "text" else {"signature": ""}))
                    self._blocks[-1][name] += text
                    if name == "text" or not self._omits_thoughts:
                        yield self._delta(type=f"{name}_delta", **{name: text})

    def finish(self, index: int) -> Iterator[Event]:
        yield from self._close()
        yield {"type": "message_delta", "delta": self._stop(), "usage": _usage(self.replies[0].usage)}
        yield {"type": "message_stop"}

    def fail(self, error: ApiError) -> Iterator[Event]:
        yield error.anthropic()

    def whole(self) -> Json:
        return self._message(self._blocks, _usage(self.replies[0].usage), **self._stop())

    def _open(self, block: Json) -> Iterator[Event]:
        yield from self._close()
        self._blocks.append(dict(block))
        yield {"type": "content_block_start", "index": len(self._blocks) - 1, "content_block": block}

    def _delta(self, **delta: str) -> Event:
        return {"type": "content_block_delta", "index": len(self._blocks) - 1, "delta": delta}

    def _close(self) -> Iterator[Event]:
        if not self._blocks:
            return
        block = self._blocks[-1]
        if block["type"] == "thinking":
            omitted = {"thinking": "", "signature": OMITTED + block["thinking"]}
            block |= omitted if self._omits_thoughts else {"signature": SIGNATURE}
            yield self._delta(type="signature_delta", signature=block["signature"])
        elif block["type"] == "tool_use":
            block["input"] = parse_arguments(block["input"])
        yield {"type": "content_block_stop", "index": len(self._blocks) - 1}

    def _stop(self) -> Json:
        reply = self.replies[0]
        by_string = reply.finish_reason == "stop" and reply.stop_string is not None
        reason = "stop_sequence" if by_string else STOP_REASONS[reply.finish_reason]
        return {"stop_reason": reason, "stop_sequence": reply.stop_string if by_string else None}

    def _message(self, content: list[Json], usage: Json, **stop: Any) -> Json:
        head = {"id": self.id, "type": "message", "role": "assistant", "model": self.alias}
        return head | {"content": content, **stop, "usage": usage}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
