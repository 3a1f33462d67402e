"""A sequence with all else that one call needs. The engine's thread writes its results, and the caller's reads them."""

import time
from collections.abc import Callable, Container
from dataclasses import dataclass, field
from typing import Literal

from bitlane.engine.sequence import Sequence
from bitlane.tensor import Array
from bitlane.text.sampling import Logprob, Sampler, logprob_of
from bitlane.text.stream import TextStream

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(eq=False, kw_only=True)
class Request(Sequence):
    sampler: Sampler = field(default_factory=Sampler)
    stream: TextStream | None = None
    end_ids: Container[int] = ()
    on_logits: Callable[[int, Array], None] | None = (
        None  # gets those of all rows that it starts with, after the first one's position
    )

    is_cancelled: bool = False
    waiters: list[Callable[[], None]] = field(default_factory=list)  # each is called once, at the next news
    texts: list[str] = field(
        default_factory=list
    )  # one for each token of the reply, and a last one for what was held back
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] | None = None
    outcome: FinishReason | Exception | None = None
    times: list[float] = field(default_factory=lambda: [time.perf_counter()])  # of the call, first token and end

    def score_prompt(self, alternatives: int) -> None:
        """Asks for `prompt_logprobs`."""
        following, scored = self.tokens[1:], list[Logprob]()

        def score(position: int, logits: Array) -> None:  # if it is set aside, it starts again
            pairs = zip(following[position : position + len(logits)], logits, strict=False)
            scored[position : position + len(logits)] = [logprob_of(*pair, alternatives) for pair in pairs]

        self.prompt_logprobs, self.on_logits, self.resumes = scored, score, False

    def append(self, token: int) -> FinishReason | None:
        """Takes the token that was chosen, and says whether that ends it."""
        if len(self.times) == 1:
            self.times.append(time.perf_counter())
        if token in self.end_ids:
            return "stop"
        self.sampler.advance(token)
        self.tokens.append(token)
        self.texts.append(self.stream.push(token) if self.stream else "")
        if self.stream and self.stream.stopped:
            return "stop"
        if self.waiters and self.taken < len(self.tokens):
            self._wake()
        return "length" if len(self.tokens) == self.limit else None

    def end(self, outcome: FinishReason | Exception) -> None:
        self.texts.append(self.stream.flush() if self.stream else "")
        self.times.append(time.perf_counter())
        self.outcome = outcome
        self._wake()

    def _wake(self) -> None:
        while self.waiters:
            self.waiters.pop()()
