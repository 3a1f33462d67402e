"""The engine: requests go in, and each step brings some of them a token further.

A GPU is never left waiting for Python. It chooses a step's tokens itself, and the next step is started before the host
has seen them. So a reply that ends costs one more row.
"""

import logging
from itertools import accumulate
from typing import cast

import numpy as np

from bitlane.engine.request import FinishReason, Request, requests_of
from bitlane.engine.rounds import Rounds
from bitlane.engine.runner import Runner
from bitlane.engine.scheduler import Scheduler, Step
from bitlane.errors import BitlaneError
from bitlane.ops import Family
from bitlane.ops.sample import NOT_FINITE, Draw
from bitlane.text.sampling import not_finite

log = logging.getLogger("bitlane")


class Engine:
    """For one thread at a time."""

    def __init__(self, runner: Runner) -> None:
        self.runner, self.scheduler = runner, Scheduler(runner.limits)
        self._rounds = Rounds(runner, self.scheduler, self._end) if runner.drafter else None
        self._choosing: list[Request] | None = None  # whose tokens the latest step gives, until they are collected

    @property
    def requests(self) -> list[Request]:
        return cast("list[Request]", self.scheduler.running + self.scheduler.waiting)

    def add(self, request: Request) -> None:
        self.scheduler.add(request)
        if request.limit == len(request.tokens) and not request.on_logits:
            self._end(request, "length")

    def cancel(self, request: Request) -> None:
        if request.age >= 0:  # else Ctrl-C came before it was sent
            self._end(request, "cancelled")

    def step(self) -> bool:
        """Returns whether there was anything to do."""
        step, was_busy = self.scheduler.plan(), self._choosing is not None
        if step and self._rounds and step.family is Family.DECODE and self._round(self._rounds, step):
            return True
        if step and step.spans:
            self._plain_step(step)
        else:
            self._collect()
        if self._rounds:
            self._rounds.note(step)
        return was_busy or step is not None

    def _round(self, rounds: Rounds, step: Step) -> bool:
        """Returns whether the step had drafts, and so is done."""
        if self._choosing and not rounds.wanted(step):
            return False
        self._collect()
        if not (outcome := rounds.run(step)):
            return False
        for request, tokens in zip(requests_of(step), outcome.tokens, strict=True):
            for token in tokens:
                if request.outcome is None:
                    self._deliver(request, token)
        self.scheduler.advance(outcome.step)
        return True

    def _plain_step(self, step: Step) -> None:
        requests = requests_of(step)
        is_decode = step.family is Family.DECODE
        # The last step left its tokens where this one reads them, if it has the same rows.
        if is_decode and requests == self._choosing and all(r.read == len(r.tokens) for r in requests):
            self.runner.read(step, None)
        else:
            if is_decode:
                self._collect()
            self.runner.read(step, self._tokens_of(step), lambda: all(request.is_cancelled for request in requests))
        self._collect()
        for request in requests:
            if request.is_cancelled:  # its rows may not have been read
                self.cancel(request)
        self.scheduler.advance(step)
        self._conclude(step, requests)

    @staticmethod
    def _tokens_of(step: Step) -> list[int]:
        tokens = []
        for sequence, (position, length, *_) in zip(step.sequences, step.spans, strict=True):
            tokens += sequence.tokens[position : position + length] or [0]  # one that has just ended lacks its last
        return tokens

    def _conclude(self, step: Step, requests: list[Request]) -> None:
        """Hands out the logits that are wanted, and starts on the choice of tokens."""
        choosing, rows, draws = [], [], []
        for request, span, end in zip(
            requests, step.spans, accumulate(span.length for span in step.spans), strict=True
        ):
            try:
                if request.on_logits and span.position < request.given_length:
                    self._hand_out_logits(request, span.position, range(end - span.length, end))
                if request.outcome is None and request.read == request.limit:
                    self._end(request, "length")
                if request.outcome is None and request.read == len(request.tokens):
                    draws.append(request.sampler.draw(request.read))
                    request.awaits_token = True
                    choosing.append(request)
                    rows.append(end - 1)
            except BitlaneError as error:
                self._end(request, error)
        on_host = [not request.suits_a_kernel(draw) for request, draw in zip(choosing, draws, strict=True)]
        self.runner.choose(rows, [Draw() if here else draw for draw, here in zip(draws, on_host, strict=True)])
        self._choosing = choosing
        if any(on_host) or not self.runner.runs_ahead:
            self._collect({place: draw for place, draw in enumerate(draws) if on_host[place]})

    def _hand_out_logits(self, request: Request, position: int, rows: range) -> None:
        for done, logits in self.runner.logits(rows):
            if not np.isfinite(logits).all():
                raise not_finite()
            if request.on_logits and request.outcome is None:
                request.on_logits(position + done, logits)

    def _collect(self, on_host: dict[int, Draw] | None = None) -> None:
        """Waits for the latest step, and gives its requests their tokens."""
        if self._choosing is None:
            return
        choosing, tokens, self._choosing = self._choosing, self.runner.chosen(), None
        for place, draw in (on_host or {}).items():
            tokens[place] = choosing[place].draw_here(draw, self.runner.logits_of_choice(place))
        for request, token in zip(choosing, tokens, strict=False):
            request.awaits_token = False
            if request.outcome is None:
                self._deliver(request, token)

    def _deliver(self, request: Request, token: int) -> None:
        try:
            outcome = not_finite() if token == NOT_FINITE else request.append(token)
        except BitlaneError as error:
            outcome = error
        if outcome == "length" and request.limit > self.runner.context:
            log.warning(f"stopped, as the context of {self.runner.context:,} tokens is full; raise -c (context=)")
        if outcome:
            self._end(request, outcome)

    def _end(self, request: Request, outcome: FinishReason | Exception) -> None:
        if request.outcome is None:
            self.scheduler.remove(request)
            request.end(outcome)
