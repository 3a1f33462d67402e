"""OpenAI's /v1/chat/completions."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from bitlane.engine import Update
from bitlane.server.errors import ApiError
from bitlane.server.job import Job
from bitlane.server.protocols.base import Conversation, Count, Effort, Objects, Served, first, text_of
from bitlane.server.protocols.choices import ChoicesRequest, ChoicesWriter
from bitlane.server.wire import Event, Json
from bitlane.text.sampling import Logprob


class ChatRequest(Conversation, ChoicesRequest):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {
        "audio": (),
        "functions": ([],),
        "function_call": ("none",),
        "modalities": (["text"],),
        "moderation": (),
        "verbosity": ("medium",),
        "web_search_options": (),
        "add_generation_prompt": (True,),
        "chat_template": (),
        "echo": (False,),
    }

    messages: Objects
    tools: Objects | None = None
    tool_choice: Any = None
    parallel_tool_calls: bool | None = None
    reasoning_effort: Effort | None = None
    logprobs: bool = False
    top_logprobs: Count = 0

    def job(self) -> Job:
        if self.top_logprobs and not self.logprobs:
            raise ApiError("top_logprobs needs logprobs; set that to true", "top_logprobs")
        messages = [
            message | {"content": text_of(message.get("content"), f"messages.{index}.content")}
            for index, message in enumerate(self.messages)
        ]
        options = {
            **self.options(),
            **self.reasoning_options(first(self.reasoning_effort, self.reasoning.effort)),
            "tools": self.tools,
            "tool_choice": self.tool_choice,
            "parallel_tool_calls": self.parallel_tool_calls,
            "logprobs": self.top_logprobs if self.logprobs else None,
        }
        return Job(messages=messages, options=options, n=self.n, ignore_eos=self.ignore_eos)

    def writer(self, served: Served) -> "ChatWriter":
        return ChatWriter(self, served)


class ChatWriter(ChoicesWriter[ChatRequest]):
    id_prefix, chunk_object, whole_object = "chatcmpl-", "chat.completion.chunk", "chat.completion"

    def __init__(self, request: ChatRequest, served: Served) -> None:
        super().__init__(request, served)
        self._calls: dict[int, int] = {}  # how many each choice has begun, once it has begun itself

    def update(self, index: int, update: Update) -> Iterator[Event]:
        if index not in self._calls:
            self._calls[index] = 0
            yield self.chunk(index, delta={"role": "assistant", "content": ""})
        deltas = [self._delta(index, *delta) for delta in update.deltas]
        records = [record for record in update.logprobs if record.token_id not in self.model.info.end_ids]
        logprobs = self._logprobs(records) if records else None
        for delta in deltas or ([{}] if logprobs else []):
            yield self.chunk(index, delta=delta, logprobs=logprobs)
            logprobs = None

    def finish(self, index: int) -> Iterator[Event]:
        yield self.chunk(index, self.replies[index].finish_reason, delta={})

    def whole_choice(self, index: int) -> Json:
        reply = self.replies[index]
        message = reply.message | {"refusal": None}
        if "reasoning_content" in message:
            message["reasoning"] = message["reasoning_content"]
        if "tool_calls" in message:
            message["content"] = message["content"] or None
        return {"message": message, "logprobs": self._logprobs(reply.logprobs or ()) if self.request.logprobs else None}

    def _delta(self, index: int, kind: str, text: str, id: str) -> Json:
        match kind:
            case "content":
                return {"content": text}
            case "reasoning":  # clients read one or the other
                return {"reasoning_content": text, "reasoning": text}
            case "call":
                self._calls[index] += 1
                call = {"id": id, "type": "function", "function": {"name": text, "arguments": ""}}
            case _:
                call = {"function": {"arguments": text}}
        return {"tool_calls": [{"index": self._calls[index] - 1, **call}]}

    def _logprobs(self, records: Sequence[Logprob]) -> Json:
        def entry(token_id: int, logprob: float) -> Json:
            spelled = self.model.token_bytes(token_id)
            return {"token": spelled.decode(errors="replace"), "logprob": logprob, "bytes": list(spelled)}

        content = [
            entry(record.token_id, record.logprob) | {"top_logprobs": [entry(*pair) for pair in record.top.items()]}
            for record in records
        ]
        return {"content": content, "refusal": None}
