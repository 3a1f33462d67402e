"""What `generate` and `chat` return."""

import asyncio
import math
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Self

from bitlane.engine.request import FinishReason, Request
from bitlane.engine.sequence import LONGEST_LEAD
from bitlane.engine.worker import Worker
from bitlane.text.message import Delta
from bitlane.text.parser import ReplyParser
from bitlane.text.sampling import Logprob


@dataclass(frozen=True)
class Usage:
    prompt_tokens: int
    cached_tokens: int  # those of the prompt that were not read again
    completion_tokens: int
    drafted: int = 0
    accepted: int = 0  # of those
    rounds: int = 0  # steps that checked a draft

    @property
    def tokens_a_round(self) -> float:
        """The mean length that a draft had in effect, with the target's own token."""
        return 1 + self.accepted / max(self.rounds, 1)


class Update(NamedTuple):
    """What a reply has gained since the last one."""

    text: str
    deltas: list[Delta]  # the same text, as parts of the message
    logprobs: list[Logprob]  # the last may be an end token's
    prompt_logprobs: list[Logprob]  # all of them
    usage: Usage  # so far


class Reply:
    """An iterator of text, for `for` or `async for`. Its attributes finish it first. Dropping it cancels it."""

    def __init__(self, request: Request, parser: ReplyParser, worker: Worker, model: object) -> None:
        self._request, self._parser, self._worker = request, parser, worker
        self._model = model  # which must not be freed yet
        self._given = self._parsed = 0  # of the request's texts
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
            await self._wait(_Bell(), self._has_news)
        if text is None:
            raise StopAsyncIteration
        return text

    async def updates(self, seconds: float = 0) -> AsyncIterator[Update]:
        """The first comes with the first token, and the last at the end. Those between are at least `seconds` apart.

        With `math.inf` there is only one.
        """
        request, bell = self._request, _Bell()
        if seconds == math.inf:
            request.taken = math.inf
            await self._wait(bell, self._has_ended)
        while self._kept is None:
            if not self._has_news():
                request.taken = request.prompt_length + self._given
                await self._wait(bell, self._has_news)
            has_ended, start, end = self._has_ended(), self._given, len(request.texts)
            # A reader that only pauses is not behind. It must keep its rank, and need not be woken for each token.
            self._given, request.taken = end, request.prompt_length + end + LONGEST_LEAD
            if has_ended:
                self._finished()
            text, deltas = "".join(request.texts[start:end]), self._parse(end, last=has_ended)
            usage = self._usage(len(request.tokens) - request.prompt_length)
            yield Update(text, deltas, request.logprobs[start:end], request.prompt_logprobs or [], usage)
            if has_ended:
                return
            due = time.monotonic() + seconds
            await bell.wait(self._worker, request, self._has_ended, seconds)
            # The ring may have been a late one, for a token that was already given.
            while (
                not self._has_ended() and len(request.tokens) <= request.taken and (left := due - time.monotonic()) > 0
            ):
                await bell.wait(self._worker, request, self._has_ended, left)

    @property
    def text(self) -> str:
        return "".join(self._finished().texts[: self._kept])

    @property
    def token_ids(self) -> list[int]:
        """Without the end token."""
        request = self._finished()
        return request.tokens[request.prompt_length :][: self._kept]

    @property
    def prompt_ids(self) -> list[int]:
        return self._request.tokens[: self._request.prompt_length]

    @property
    def message(self) -> dict[str, Any]:
        """The assistant's, in OpenAI's shape, with its reasoning and tool calls apart from its content."""
        return self._parsed_whole().message

    @property
    def finish_reason(self) -> FinishReason | Literal["tool_calls"]:
        outcome = self._finished().outcome
        if self._kept is not None or not isinstance(outcome, str):
            return "cancelled"
        return "tool_calls" if outcome == "stop" and self._parser.tools and self._parsed_whole().called else outcome

    @property
    def stop_string(self) -> str | None:
        """The one that ended it, if one did."""
        stream = self._finished().stream
        return stream.stopped_by if stream and self._kept is None else None

    @property
    def first_token_seconds(self) -> float:
        """From the call to the first token, or to the end if there was none."""
        called, *later = self._finished().times
        return later[0] - called if later else 0.0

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
        return self._usage(len(self.token_ids))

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

    def _usage(self, count: int) -> Usage:
        request = self._request
        return Usage(request.prompt_length, request.resumed, count, request.drafted, request.accepted, request.rounds)

    def _parse(self, end: int, *, last: bool) -> list[Delta]:
        start, self._parsed = self._parsed, end
        return self._parser.push("".join(self._request.texts[start:end]), last=last)

    def _parsed_whole(self) -> ReplyParser:
        self._parse(len(self._finished().texts[: self._kept]), last=True)
        return self._parser

    def _has_ended(self) -> bool:
        return self._request.outcome is not None

    def _has_news(self) -> bool:
        return self._given < len(self._request.texts) or self._has_ended()

    def _take(self) -> str | None:
        """The next piece of text, "" if there is none yet, or None at the end."""
        request, text = self._request, ""
        has_ended = self._has_ended()  # before the texts are counted, as more may come meanwhile
        while self._kept is None and not text and self._given < len(request.texts):
            text, self._given = request.texts[self._given], self._given + 1
        request.taken = max(request.taken, request.prompt_length + self._given)
        if text or not (has_ended or self._kept is not None):
            return text
        self._finished()
        return None

    async def _wait(self, bell: "_Bell", has_news: Callable[[], bool]) -> None:
        while not has_news():
            await bell.wait(self._worker, self._request, has_news)


class _Bell:
    """Wakes a coroutine from the engine's thread."""

    def __init__(self) -> None:
        self._loop, self._rung = asyncio.get_running_loop(), asyncio.Event()

    def __call__(self) -> None:
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._rung.set)

    async def wait(
        self, worker: Worker, request: Request, has_news: Callable[[], bool], seconds: float = math.inf
    ) -> None:
        """Until there may be news, or for so long."""
        self._rung.clear()
        worker.notify(request, has_news, self)
        timer = self._loop.call_later(seconds, self._rung.set) if seconds < math.inf else None
        await self._rung.wait()
        if timer:
            timer.cancel()
