"""OpenAI's /v1/responses, without stored state."""

import json
from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, ClassVar

from pydantic import BeforeValidator, Field

from bitlane.engine import Update
from bitlane.server.errors import ApiError, unsupported
from bitlane.server.job import Job
from bitlane.server.protocols.base import (
    Conversation,
    Count,
    Fields,
    Objects,
    Served,
    Writer,
    function_call,
    new_id,
    schema_of,
    text_of,
)
from bitlane.server.protocols.response_tools import ResponseTools, custom_input, flat_name
from bitlane.server.wire import Event, Json


def _as_items(input: Any) -> Any:
    return [{"role": "user", "content": input}] if isinstance(input, str) else input


class Text(Fields):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {"verbosity": ("medium",)}

    format: Json | None = None


class ResponsesRequest(Conversation):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {
        **dict.fromkeys(("previous_response_id", "conversation", "prompt", "moderation", "image"), ()),
        "background": (False,),
        "context_management": ([],),
        "top_logprobs": (0,),
        "truncation": ("disabled", "auto"),  # a prompt that would need it is refused
    }

    input: Annotated[Objects, BeforeValidator(_as_items), Field(min_length=1)]
    instructions: str | None = None
    max_output_tokens: Count | None = None
    tools: Objects = []  # noqa: RUF012, as pydantic copies it
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    text: Text = Text()
    include: Annotated[list[str], Field(fail_fast=True)] | None = None
    metadata: Json | None = None

    @cached_property
    def flat_tools(self) -> ResponseTools:
        return ResponseTools(self.tools)

    def job(self) -> Job:
        if "message.output_text.logprobs" in (self.include or ()):
            raise unsupported("include", "ask /v1/chat/completions for logprobs")
        messages = [{"role": "system", "content": self.instructions}] if self.instructions else []
        for index, item in enumerate(self.input):
            _append(messages, _message(item, f"input.{index}"))
        options = {
            **self.sampling(),
            **self.reasoning_options(self.reasoning.effort),
            "max_tokens": self.max_output_tokens,
            "schema": schema_of(self.text.format, "text.format"),
            "tools": self.flat_tools.functions,
            "tool_choice": self.flat_tools.choice(self.tool_choice),
            "parallel_tool_calls": self.parallel_tool_calls,
        }
        return Job(messages=messages, options=options, ignore_eos=self.ignore_eos)

    def writer(self, served: Served) -> "ResponsesWriter":
        return ResponsesWriter(self, served)


def _message(item: Any, param: str) -> Json:
    def assistant(**fields: Any) -> Json:
        return {"role": "assistant", "content": "", "reasoning_content": "", "tool_calls": []} | fields

    match item:
        case {"role": str(role)} if item.get("type") in (None, "message"):
            content = text_of(item.get("content"), f"{param}.content")
            return assistant(content=content) if role == "assistant" else {"role": role, "content": content}
        case {"type": "reasoning"}:
            return assistant(reasoning_content=text_of(item.get("content") or item.get("summary"), f"{param}.content"))
        case {"type": "function_call" | "custom_tool_call" as kind, "name": str(name)}:
            arguments = item.get("arguments") if kind == "function_call" else json.dumps({"input": item.get("input")})
            call = function_call(item.get("call_id"), flat_name(item.get("namespace"), name), arguments)
            return assistant(tool_calls=[call])
        case {"type": "function_call_output" | "custom_tool_call_output"}:
            output = text_of(item.get("output"), f"{param}.output")
            return {"role": "tool", "tool_call_id": item.get("call_id"), "content": output}
    raise unsupported(param, "give messages, reasoning, and the calls and outputs of functions and custom tools")


def _append(messages: list[Json], message: Json) -> None:
    """The items of one turn of the assistant are one message to a template."""
    if messages and messages[-1]["role"] == message["role"] == "assistant":
        for key in ("content", "reasoning_content", "tool_calls"):
            messages[-1][key] += message[key]
    else:
        messages.append(message)


class ResponsesWriter(Writer[ResponsesRequest]):
    id_prefix = "resp_"

    def __init__(self, request: ResponsesRequest, served: Served) -> None:
        super().__init__(request, served)
        self._output: list[Json] = []  # the items that are done
        self._item: Json | None = None
        self._text = ""  # of `_item`
        self._events = 0

    def begin(self) -> Iterator[Event]:
        yield self._event("created", response=self._response("in_progress"))
        yield self._event("in_progress", response=self._response("in_progress"))

    def update(self, index: int, update: Update) -> Iterator[Event]:
        for kind, text, id in update.deltas:
            if kind == "call":
                yield from self._open(self.request.flat_tools.call(text, id))
                continue
            if kind == "reasoning" and self._kind != "reasoning":
                yield from self._open({"id": new_id("rs_"), "type": "reasoning", "summary": [], "content": []})
            elif kind == "content" and self._kind != "message":
                yield from self._open({"id": new_id("msg_"), "type": "message", "role": "assistant", "content": []})
            self._text += text
            if self._kind == "function_call":
                yield self._item_event("function_call_arguments.delta", delta=text)
            elif self._kind != "custom_tool_call":  # that is sent whole, once it is out of its JSON
                yield self._text_event("delta", delta=text)

    def finish(self, index: int) -> Iterator[Event]:
        yield from self._close(self._status)
        yield self._event(self._status, response=self.whole())

    def fail(self, error: ApiError) -> Iterator[Event]:
        failed = self._response("failed", error={"code": "server_error", "message": error.message})
        yield self._event("failed", response=failed)

    def whole(self) -> Json:
        usage, thought = self.replies[0].usage, self.replies[0].message.get("reasoning_content", "")
        reasoning_tokens = min(len(self.model.tokenize(thought, add_bos=False)), usage.completion_tokens)
        return self._response(
            self._status,
            incomplete_details={"reason": "max_output_tokens"} if self._status == "incomplete" else None,
            usage={
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
                "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            },
        )

    @property
    def _status(self) -> str:
        return "incomplete" if self.replies[0].finish_reason == "length" else "completed"

    @property
    def _kind(self) -> str | None:
        return str(self._item["type"]) if self._item else None

    def _open(self, item: Json) -> Iterator[Event]:
        yield from self._close("completed")
        self._item, self._text = item | {"status": "in_progress"}, ""
        yield self._event("output_item.added", output_index=len(self._output), item=self._item)
        if "content" in item:
            yield self._item_event("content_part.added", content_index=0, part=self._part())

    def _close(self, status: str) -> Iterator[Event]:
        if self._item is None:
            return
        done: Json
        if self._kind == "function_call":
            done = {"arguments": self._text}
            yield self._item_event("function_call_arguments.done", name=self._item["name"], **done)
        elif self._kind == "custom_tool_call":
            done = {"input": custom_input(self._text)}
            yield self._item_event("custom_tool_call_input.delta", delta=done["input"])
            yield self._item_event("custom_tool_call_input.done", **done)
        else:
            done = {"content": [self._part()]}
            yield self._text_event("done", text=self._text)
            yield self._item_event("content_part.done", content_index=0, part=self._part())
        item, self._item = self._item | done | {"status": status}, None
        yield self._event("output_item.done", output_index=len(self._output), item=item)
        self._output.append(item)

    def _part(self) -> Json:
        if self._kind == "reasoning":
            return {"type": "reasoning_text", "text": self._text}
        return {"type": "output_text", "text": self._text, "annotations": [], "logprobs": []}

    def _text_event(self, stage: str, **fields: Any) -> Event:
        if self._kind == "reasoning":
            return self._item_event(f"reasoning_text.{stage}", content_index=0, **fields)
        return self._item_event(f"output_text.{stage}", content_index=0, logprobs=[], **fields)

    def _item_event(self, name: str, /, **fields: Any) -> Event:
        assert self._item
        return self._event(name, item_id=self._item["id"], output_index=len(self._output), **fields)

    def _event(self, name: str, /, **fields: Any) -> Event:
        self._events += 1
        return {"type": f"response.{name}", "sequence_number": self._events - 1, **fields}

    def _response(self, status: str, **fields: Any) -> Json:
        echoed = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p")
        return {
            "id": self.id,
            "object": "response",
            "created_at": self.created,
            "model": self.alias,
            "status": status,
            "output": list(self._output),
            "store": False,
            **dict.fromkeys(("error", "incomplete_details", "usage")),
            **{name: getattr(self.request, name) for name in (*echoed, "tools", "tool_choice", "parallel_tool_calls")},
            **fields,
        }
