"""What `generate` and `chat` return."""

import asyncio
from contextlib import suppress
from dataclasses import dataclass
from typing import Self

from bitlane.engine.request import FinishReason, Request
from bitlane.engine.worker import Worker
from bitlane.text.sampling import Logprob


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # those of the prompt that were not read again
    completion_tokens: int


class Reply:
    """An iterator of text, for `for` or `async for`. Its attributes finish it first. Dropping it cancels it."""

    def __init__(self, request: Request, worker: Worker, model: object) -> None:
        self._request, self._worker = request, worker
        self._model = model  # which must not be freed yet
        self._given = 0  # of the request's texts
        self._kept: int | None = None  # if it was closed early, the tokens that its reader had had

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> str:
        while (text := self._take()) == "":
            self._worker.wait(self._request, self._has_news)
        if text is None:
            raise StopIteration
        return text

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> str:
        while (text := self._take()) == "":
            await self._news()
        if text is None:
            raise StopAsyncIteration
        return text

    @property
    def text(self) -> str:
        return "".join(self._finished().texts[: self._kept])

    @property
    def token_ids(self) -> list[int]:
        """Without the end token."""
        request = self._finished()
        return request.tokens[request.prompt_length :][: self._kept]

    @property
    def finish_reason(self) -> FinishReason:
        outcome = self._finished().outcome
        return outcome if isinstance(outcome, str) and self._kept is None else "cancelled"

    @property
    def logprobs(self) -> list[Logprob] | None:
        """One for each of `token_ids`, if they were asked for."""
        count, request = len(self.token_ids), self._request
        return None if request.sampler.logprobs is None else request.logprobs[:count]

    @property
    def prompt_logprobs(self) -> list[Logprob] | None:
        """One for each token of the prompt but the first, if they were asked for."""
        return self._finished().prompt_logprobs

    @property
    def usage(self) -> Usage:
        count, request = len(self.token_ids), self._request
        return Usage(request.prompt_length, request.resumed, count)

    def wait(self) -> None:
        """Until it has ended."""
        self._finished()

    def close(self) -> None:
        """Cancels it. What was generated but not yet read is dropped."""
        request = self._request
        has_had_all = request.outcome is not None and request.taken >= len(request.tokens)
        if self._kept is None and not has_had_all:
            self._kept = int(max(0, min(request.taken, len(request.tokens)) - request.prompt_length))
        self._worker.cancel(request)

    __del__ = close

    def _finished(self) -> Request:
        if self._kept is None:
            self._worker.finish(self._request)
        return self._request

    def _has_news(self) -> bool:
        return self._given < len(self._request.texts) or self._request.outcome is not None

    def _take(self) -> str | None:
        """The next piece of text, "" if there is none yet, or None at the end."""
        request, text = self._request, ""
        has_ended = request.outcome is not None  # before the texts are counted, as more may come meanwhile
        while self._kept is None and not text and self._given < len(request.texts):
            text, self._given = request.texts[self._given], self._given + 1
        request.taken = max(request.taken, request.prompt_length + self._given)
        if text or not (has_ended or self._kept is not None):
            return text
        self._finished()
        return None

    async def _news(self) -> None:
        loop, news = asyncio.get_running_loop(), asyncio.Event()

        def wake() -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(news.set)

        self._worker.notify(self._request, self._has_news, wake)
        await news.wait()
