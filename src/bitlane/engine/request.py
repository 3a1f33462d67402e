"""A sequence with all else that one call needs. The engine's thread writes its results, and the caller's reads them."""

import time
from collections.abc import Callable, Container, Iterable
from dataclasses import dataclass, field
from typing import Literal, cast

from bitlane.engine.scheduler import Step
from bitlane.engine.sequence import Sequence
from bitlane.ops.sample import NOT_FINITE, Draw
from bitlane.tensor import Array
from bitlane.text.sampling import Logprob, Sampler, logprob_of
from bitlane.text.stream import TextStream

FinishReason = Literal["stop", "length", "cancelled"]


@dataclass(eq=False, kw_only=True)
class Request(Sequence):
    sampler: Sampler = field(default_factory=Sampler)
    stream: TextStream | None = None
    end_ids: Container[int] = ()
    # It gets those of all the rows that the request starts with, some at a time, after the first one's position.
    on_logits: Callable[[int, Array], None] | None = None

    is_cancelled: bool = False
    waiters: list[Callable[[], None]] = field(default_factory=list)  # each is called once, at the next news
    # One for each token of the reply, and a last one for what was held back.
    texts: list[str] = field(default_factory=list)
    logprobs: list[Logprob] = field(default_factory=list)
    prompt_logprobs: list[Logprob] | None = None
    outcome: FinishReason | Exception | None = None
    times: list[float] = field(default_factory=lambda: [time.perf_counter()])  # of the call, first token and end
    drafted: int = 0
    accepted: int = 0
    rounds: int = 0
    _history: str = ""

    @property
    def history(self) -> str:
        """A character for each token, which Python searches quickly."""
        self._history += "".join(map(chr, self.tokens[len(self._history) :]))
        return self._history

    def score_prompt(self, alternatives: int) -> None:
        """Asks for `prompt_logprobs`."""
        following, scored = self.tokens[1:], list[Logprob]()

        def score(position: int, logits: Array) -> None:  # if it is set aside, it starts again
            pairs = zip(following[position : position + len(logits)], logits, strict=False)
            scored[position : position + len(logits)] = [logprob_of(*pair, alternatives) for pair in pairs]

        self.prompt_logprobs, self.on_logits, self.resumes = scored, score, False

    def suits_a_kernel(self, draw: Draw) -> bool:
        return draw.suits_a_kernel and self.sampler.logprobs is None

    def draw_here(self, draw: Draw, logits: Array) -> int:
        token = draw.choose(logits.copy())
        if self.sampler.logprobs is not None and token != NOT_FINITE:
            self.logprobs.append(logprob_of(token, logits, self.sampler.logprobs))
        return token

    def verify(self, draft: list[int], drawn: Iterable[int]) -> list[int]:
        """The target's tokens, up to the first that the draft got wrong."""
        tokens = []
        for token, guess in zip(drawn, [*draft, None], strict=False):
            tokens.append(token)
            if token != guess or token == NOT_FINITE or token in self.end_ids:
                break
        self.count_round(len(draft), len(tokens) - 1)
        return tokens

    def count_round(self, drafted: int, accepted: int) -> None:
        self.drafted += drafted
        self.accepted += accepted
        self.rounds += bool(drafted)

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
            del self.logprobs[len(self.texts) :]  # a round may have drawn further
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


def requests_of(step: Step) -> list[Request]:
    return cast("list[Request]", step.sequences)
