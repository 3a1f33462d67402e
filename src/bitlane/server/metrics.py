"""What the server counts and logs of each request. None of it is text from one."""

import logging
import time
from collections.abc import Collection

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from bitlane.engine import Reply

log = logging.getLogger("bitlane.server")

CLIENT_LEFT = 499  # as nginx counts it
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 50, 100, 250)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)

        def counter(name: str, meaning: str, *labels: str) -> Counter:
            return Counter(f"bitlane_{name}", meaning, labels, registry=registry)

        def histogram(name: str, meaning: str, *labels: str) -> Histogram:
            return Histogram(f"bitlane_{name}_seconds", meaning, labels, buckets=_SECONDS, registry=registry)

        self.requests = counter("requests", "Requests that have ended", "path", "status")
        self.replies = counter("replies", "Replies that have ended", "finish_reason")
        self.prompt_tokens = counter("prompt_tokens", "Tokens of prompts, cached or not")
        self.cached_tokens = counter("cached_tokens", "Tokens of prompts that were not read again")
        self.completion_tokens = counter("completion_tokens", "Generated tokens")
        self.drafted = counter("drafted_tokens", "Tokens that a drafter proposed")
        self.accepted = counter("accepted_tokens", "Drafted tokens that were right")
        self.rounds = counter("draft_rounds", "Drafts that were checked")
        self.draft_length = Gauge("bitlane_tokens_a_round", "Their mean yield in the latest reply", registry=registry)
        self.queued = Gauge("bitlane_queued_replies", "Replies that are running or waiting", registry=registry)
        self.request_seconds = histogram("request", "From a request's arrival to its end", "path")
        self.first_token_seconds = histogram("first_token", "From a reply's start to its first token, waiting included")

    def count_reply(self, reply: Reply) -> None:
        """One that has ended or was closed."""
        try:
            usage = reply.usage
        except Exception:  # its client has been told
            self.replies.labels("error").inc()
            return
        self.replies.labels(reply.finish_reason).inc()
        if usage.completion_tokens:
            self.first_token_seconds.observe(reply.first_token_seconds)
        self.prompt_tokens.inc(usage.prompt_tokens)
        self.cached_tokens.inc(usage.cached_tokens)
        self.completion_tokens.inc(usage.completion_tokens)
        self.drafted.inc(usage.drafted)
        self.accepted.inc(usage.accepted)
        self.rounds.inc(usage.rounds)
        self.draft_length.set(usage.tokens_a_round)


class Recorder:
    """ASGI middleware. A path that is not the server's own is a client's text, and is recorded as "other"."""

    def __init__(self, app: ASGIApp, metrics: Metrics, paths: Collection[str]) -> None:
        self._app, self._metrics, self._paths = app, metrics, paths

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        status, started = CLIENT_LEFT, time.perf_counter()

        async def watched(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watched)
        finally:
            path, seconds = scope["path"] if scope["path"] in self._paths else "other", time.perf_counter() - started
            self._metrics.requests.labels(path, status).inc()
            self._metrics.request_seconds.labels(path).observe(seconds)
            if scope["method"] == "POST" or status >= 400:
                log.info("%s %d in %.3f s", path, status, seconds)
