"""What OpenAI's two older protocols share: several choices, in chunks of one shape."""

from abc import abstractmethod
from collections.abc import Iterator
from typing import Annotated, ClassVar, TypeVar

from pydantic import Field

from bitlane.server.errors import ApiError
from bitlane.server.protocols.base import Fields, Generation, Stops, Whole, Writer, first, schema_of
from bitlane.server.settings import MAX_CHOICES
from bitlane.server.wire import Event, Json

Limit = Annotated[Whole, Field(ge=-1)]  # llama.cpp's -1 is no limit


class StreamOptions(Fields):
    include_usage: bool | None = None


class ChoicesRequest(Generation):
    n: Annotated[Whole, Field(ge=1, le=MAX_CHOICES)] = 1
    max_completion_tokens: Limit | None = None
    max_tokens: Limit | None = None
    n_predict: Limit | None = None
    stop: Stops | None = None
    response_format: Json | None = None
    json_schema: Json | None = None
    stream_options: StreamOptions = StreamOptions()

    def options(self) -> Json:
        limit = first(self.max_completion_tokens, self.max_tokens, self.n_predict)
        return self.sampling() | {
            "max_tokens": None if limit == -1 else limit,
            "stop": self.stop and [text for text in self.stop if text],
            "schema": first(schema_of(self.response_format, "response_format"), self.json_schema),
        }


Request = TypeVar("Request", bound=ChoicesRequest)


class ChoicesWriter(Writer[Request]):
    chunk_object: ClassVar[str]
    whole_object: ClassVar[str]

    @abstractmethod
    def whole_choice(self, index: int) -> Json: ...

    def chunk(self, index: int, finish_reason: str | None = None, **fields: object) -> Json:
        choice = {"index": index, "logprobs": None, "finish_reason": finish_reason, **fields}
        return self._envelope(self.chunk_object, choices=[choice])

    def end(self) -> Iterator[Event]:
        if self.request.stream_options.include_usage:
            yield self._envelope(self.chunk_object, choices=[], usage=self._usage())
        yield "[DONE]"

    def fail(self, error: ApiError) -> Iterator[Event]:
        yield error.openai()

    def whole(self) -> Json:
        choices = [
            {"index": index, **self.whole_choice(index), "finish_reason": reply.finish_reason}
            for index, reply in enumerate(self.replies)
        ]
        return self._envelope(self.whole_object, choices=choices, usage=self._usage())

    def _envelope(self, kind: str, **fields: object) -> Json:
        return {"id": self.id, "object": kind, "created": self.created, "model": self.alias, **fields}

    def _usage(self) -> Json:
        """A prompt counts once, however many choices it has."""
        prompts = [reply.usage for reply in self.replies[:: self.request.n]]
        read = sum(usage.prompt_tokens for usage in prompts)
        written = sum(reply.usage.completion_tokens for reply in self.replies)
        return {
            "prompt_tokens": read,
            "completion_tokens": written,
            "total_tokens": read + written,
            "prompt_tokens_details": {"cached_tokens": sum(usage.cached_tokens for usage in prompts)},
        }
