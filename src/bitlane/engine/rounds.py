"""Rounds: decode steps whose spans hold drafts.

The target draws a token after every row, exactly as it would have in a step for each, and keeps the rows up to its
first disagreement with the drafts. So a drafter can change how soon a token comes, but never which.
"""

import math
import time
from collections.abc import Callable
from itertools import accumulate, compress, takewhile
from typing import NamedTuple

from bitlane.engine.draft_lengths import FIRST_PAUSE, DraftLengths
from bitlane.engine.draft_programs import DraftPrograms
from bitlane.engine.drafters import Network, Search
from bitlane.engine.programs import Kind, Stage
from bitlane.engine.request import Request, requests_of
from bitlane.engine.runner import Runner
from bitlane.engine.scheduler import Scheduler, Step
from bitlane.errors import BitlaneError
from bitlane.graph.mailbox import mailbox
from bitlane.ops import Family
from bitlane.ops.sample import Draw

# Guesses, in plain steps, on the hopeful side: a length that looks too dear is never timed.
ROUND_COST, GPU_ROW_COST, CPU_ROW_COST = 0.05, 0.01, 0.06
# Steps without a draft, after which a drafter is left behind: one that is dear to keep up, and one that is cheap.
PATIENCE, LONG_PATIENCE = 2 * FIRST_PAUSE, 8 * FIRST_PAUSE


class Outcome(NamedTuple):
    step: Step  # with only the rows that were kept
    tokens: list[list[int]]  # for each sequence


class Rounds:
    def __init__(self, runner: Runner, scheduler: Scheduler, fail: Callable[[Request, Exception], None]) -> None:
        assert isinstance(runner.programs, DraftPrograms)
        self._runner, self._scheduler, self._programs, self._fail = runner, scheduler, runner.programs, fail
        self._search = runner.drafter if isinstance(runner.drafter, Search) else None
        self._network, self._is_fixed = runner.programs.network, runner.settings.draft_max is not None
        self._lengths = DraftLengths(self._guess_cost)
        self._pass_cost = (
            runner.bytes_of(Kind(Family.DECODE, 1, Stage.DRAFT)) / runner.bytes_a_token if self._network else 0
        )
        confidence = runner.settings.draft_confidence * bool(self._network and self._network.has_confidence)
        self._least_logit = math.log(confidence / (1 - confidence)) if confidence else None
        self._rows = runner.budget.decode_rows
        self._mailbox = mailbox(runner.programs.first, runner.programs.batch_port, self._rows, runner.budget.host)
        self._last_plain = 0, 0.0  # the size and the end of the latest step, if it was a plain one

    def wanted(self, step: Step) -> dict[Request, int]:
        """The length of each one's draft. A token that is still being chosen may change that."""
        requests, spare = requests_of(step), self._rows - len(step.spans)
        if not spare or any(
            span.length > 1 or r.read + 1 < r.length for r, span in zip(requests, step.spans, strict=True)
        ):
            return {}
        able = [request for request in requests if self._can_draft(request)]
        most, length = self._programs.most_drafting, self._programs.length
        if able and not self._is_fixed:
            fitting = min(length, spare // len(able)) * (len(able) <= most)
            length = self._lengths.choose(self._size(len(requests)), fitting, len(able) / len(requests))
        if not length:
            return {}
        lengths = {request: min(length, request.limit - request.length - 1) for request in able[:most]}
        return dict(
            pair for pair, rows in zip(lengths.items(), accumulate(lengths.values()), strict=True) if rows <= spare
        )

    def _can_draft(self, request: Request) -> bool:
        has_room = request.length + 1 < request.limit and not (
            request.on_logits and request.read < request.given_length
        )
        return has_room and request.is_followed and (not self._search or bool(self._search.propose(request.history, 1)))

    def note(self, step: Step | None) -> None:
        """After each step that was no round."""
        size, now = self._size(len(step.spans)) if step and step.family is Family.DECODE else 0, time.perf_counter()
        if size and size == self._last_plain[0]:
            self._lengths.time(size, 0, now - self._last_plain[1])
        self._last_plain = size, now
        self._lengths.idle_steps += bool(size)
        if step and size and self._network and not self._is_fixed and self._has_given_up(self._network, size):
            for sequence in step.sequences:
                sequence.is_followed = False

    def _has_given_up(self, network: Network, size: int) -> bool:
        if network.follows_cheaply:
            return self._lengths.idle_steps >= LONG_PATIENCE
        return self._lengths.idle_steps >= PATIENCE or size > self._programs.most_drafting

    def run(self, step: Step) -> Outcome | None:
        """All earlier tokens must be known. Returns None if nothing can be drafted after all."""
        started, lengths = time.perf_counter(), self._wanted_of_the_living(step)
        longest = max(lengths.values(), default=0)
        reach = self._programs.block if self._network and self._network.is_block else longest
        if not lengths or not (drafting := self._scheduler.lengthen(step, lengths, reach)):
            return None
        requests = requests_of(step)
        drafts = self._read(step, requests, drafting)
        if drafts is None and any(request.sampler.looks_back for request in requests[:drafting]):
            drafts = self._split(step, self._mailbox.collect())
        draws = [
            self._draws(request, drafts[index] if drafts else [0] * (span.length - 1))
            for index, (request, span) in enumerate(zip(requests, step.spans, strict=True))
        ]
        flat: list[Draw] = []
        for request, span, own in zip(requests, step.spans, draws, strict=True):
            flat += (draw if request.suits_a_kernel(draw) else Draw() for draw in own)
            flat += [Draw()] * (span.length - len(own))
        self._runner.choose(range(len(flat)), flat)
        chosen = self._runner.chosen()
        outcome = self._judge(step, requests, drafts or self._split(step, self._mailbox.collect()), draws, chosen)
        if outcome.step.spans != step.spans and self._runner.limits.slots:
            self._runner.replay(step, [span.length for span in outcome.step.spans[:drafting]])
        self._lengths.time(self._size(len(requests)), longest, time.perf_counter() - started)
        self._last_plain = 0, 0.0
        return outcome

    def _wanted_of_the_living(self, step: Step) -> dict[Request, int]:
        """Those that their latest token ended leave the step, as their memory may go to another's drafts."""
        lives = [request.outcome is None for request in requests_of(step)]
        step.sequences, step.spans = list(compress(step.sequences, lives)), list(compress(step.spans, lives))
        return self.wanted(step)

    def _read(self, step: Step, requests: list[Request], drafting: int) -> list[list[int]] | None:
        """Starts the step. Returns the drafts, unless they are on their way to the mailbox."""
        runner, search = self._runner, self._search

        def tokens(drafts: list[list[int]]) -> list[int]:
            return [token for r, draft in zip(requests, drafts, strict=True) for token in (r.tokens[-1], *draft)]

        drafts = [
            search.propose(request.history, span.length - 1) if search and span.length > 1 else [0] * (span.length - 1)
            for request, span in zip(requests, step.spans, strict=True)
        ]
        if not search:
            runner.write_batch(step, tokens(drafts))
            self._programs.draft(step.spans[:drafting])
            self._mailbox.post()
            if self._least_logit is None:
                runner.run_batch(step)
                return None
            drafts = self._split(step, self._mailbox.collect())
            for index, logits in enumerate(self._programs.confidences(drafting).tolist()):
                del drafts[index][len(list(takewhile(self._least_logit.__le__, logits))) :]
                step.spans[index] = step.spans[index]._replace(length=1 + len(drafts[index]))
        runner.read(step, tokens(drafts))
        return drafts

    @staticmethod
    def _split(step: Step, tokens: list[int]) -> list[list[int]]:
        ends = accumulate(span.length for span in step.spans)
        return [tokens[end - span.length + 1 : end] for span, end in zip(step.spans, ends, strict=True)]

    def _draws(self, request: Request, draft: list[int]) -> list[Draw]:
        try:
            return request.sampler.draws(request.read + 1, draft, self._runner.decoder.vocabulary)
        except BitlaneError as error:
            self._fail(request, error)
            return [Draw()]

    def _judge(
        self, step: Step, requests: list[Request], drafts: list[list[int]], draws: list[list[Draw]], chosen: list[int]
    ) -> Outcome:
        outcome, first = Outcome(Step(Family.DECODE, step.sequences), []), 0
        for request, span, draft, own in zip(requests, step.spans, drafts, draws, strict=True):
            drawn = (self._token(request, draw, row, chosen) for row, draw in enumerate(own, first))
            outcome.tokens.append(tokens := request.verify(draft, drawn))
            outcome.step.spans.append(span._replace(length=len(tokens)))
            if draft:
                self._lengths.count(len(draft), len(tokens) - 1)
            first += span.length
        return outcome

    def _token(self, request: Request, draw: Draw, row: int, chosen: list[int]) -> int:
        return (
            chosen[row] if request.suits_a_kernel(draw) else request.draw_here(draw, self._runner.logits_of_choice(row))
        )

    def _size(self, sequences: int) -> int:
        return self._programs.fitting(Family.DECODE, sequences).rows

    def _guess_cost(self, sequences: int, length: int) -> float:
        passes = 1 if self._network and self._network.is_block else length
        row_cost = GPU_ROW_COST if self._runner.runs_ahead else CPU_ROW_COST
        return 1 + ROUND_COST + passes * self._pass_cost + sequences * length * row_cost / (1 + sequences * row_cost)
