"""Tokens a second through the engine that users run, as llama-bench measures them: random prompts, and one warm-up."""

import math
import statistics
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
from numpy.random import Generator

from bitlane.engine import Model
from bitlane.engine.request import Request
from bitlane.engine.scheduler import REWRITTEN_TOKENS
from bitlane.engine.sequence import LONGEST_LEAD
from bitlane.errors import BitlaneError
from bitlane.ops.batch import PAGE
from bitlane.tensor import Array, round_up
from bitlane.text.sampling import Sampler, Sampling


@dataclass(frozen=True)
class Test:
    """The fields are named as in llama-bench. One of the first two is zero."""

    n_prompt: int
    n_gen: int
    n_depth: int = 0
    n_parallel: int = 1
    synthetic_length: float | None = None  # the mean tokens of a round, whatever its drafts are

    @property
    def context(self) -> int:
        read = self.n_depth + 1 + max(self.n_prompt, self.n_gen + 1, (REWRITTEN_TOKENS + 1) * bool(self.n_depth))
        return read + 1  # or the engine would warn that it is full

    def __str__(self) -> str:
        name = f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"
        name += f", synthetic {self.synthetic_length:g} a round" if self.synthetic_length and self.n_gen else ""
        return name + f" @ d{self.n_depth}" * bool(self.n_depth) + f" x {self.n_parallel}" * (self.n_parallel > 1)


@dataclass(frozen=True)
class Result:
    samples_ts: list[float]  # over all the sequences
    tokens: list[int]  # that the last run read for its last sequence
    logits: Array  # after them, unless it drafted
    rounds: int  # of that sequence

    @property
    def avg_ts(self) -> float:
        return statistics.mean(self.samples_ts)

    @property
    def stddev_ts(self) -> float:
        return statistics.stdev(self.samples_ts) if len(self.samples_ts) > 1 else 0.0


@dataclass(eq=False, kw_only=True)
class Synthetic(Request):
    """Random weights accept no draft. This accepts them blindly, so its text is not the model's."""

    length_a_round: float

    def verify(self, draft: list[int], drawn: Iterable[int]) -> list[int]:
        owed = round((self.length_a_round - 1) * (self.rounds + 1)) - self.accepted
        accepted = min(owed, len(draft))
        tokens = [*draft[:accepted], list(drawn)[accepted]]
        self.count_round(len(draft), accepted)
        return tokens


def random_tokens(model: Model, length: int, seed: int | Generator | None = None) -> list[int]:
    """With no seed, the model has not seen them."""
    random = np.random.default_rng(seed)
    return list(random.integers(model._runner.decoder.vocabulary, size=length).tolist())


def bench(model: Model, test: Test, repetitions: int, seed: int | None = None) -> Result:
    """With a seed, which a model must not be given twice, the runs read the same tokens."""
    limits = model._runner.limits
    most = min(limits.parallel, limits.pages * PAGE // round_up(test.context, PAGE), (limits.slots or math.inf) - 1)
    if limits.window_pages:
        most = min(most, limits.window_pages // min(round_up(test.context, PAGE) // PAGE, limits.reach + 2))
    if test.n_parallel > most:
        raise BitlaneError(f"the sequences of {test} do not fit in memory together; lower -npl or -d")
    if test.synthetic_length and not model._runner.drafter:
        raise BitlaneError("--spec-synth-len needs a drafter; give one with -md")
    random = np.random.default_rng(seed)
    pasts = [random_tokens(model, test.n_depth, index) for index in range(test.n_parallel)]
    if test.n_depth and test.n_prompt:  # this leaves a state at the last page of each
        _read(model, pasts, REWRITTEN_TOKENS + 1, random)
    runs = [
        _read(model, pasts, test.n_prompt, random) if test.n_prompt else _generate(model, pasts, test, random)
        for _ in range(1 + repetitions)
    ]
    logits = model._runner.logits_of_choice(test.n_parallel - 1 if test.n_gen else 0)
    return Result([rate for rate, _ in runs[1:]], runs[-1][1].tokens[:-1], logits, runs[-1][1].rounds)


def _read(model: Model, pasts: list[list[int]], length: int, random: Generator) -> tuple[float, Request]:
    """Up to the first token. What has to be read again of a past counts too."""
    prompts = [past + random_tokens(model, length, random) for past in pasts]
    requests = [Request(tokens=prompt, limit=len(prompt) + 1) for prompt in prompts]
    started = time.perf_counter()
    model._worker.submit(*requests)
    seconds = _finish(model, requests) - started
    return sum(request.prompt_length - request.resumed for request in requests) / seconds, requests[-1]


def _generate(model: Model, pasts: list[list[int]], test: Test, random: Generator) -> tuple[float, Request]:
    """With the default sampling. The sequences are paused after their prompts, so that all start together."""
    prompts = [list(past) or random_tokens(model, 1, random) for past in pasts]
    steps, length = test.n_gen, test.synthetic_length
    kind: Callable[..., Request] = partial(Synthetic, length_a_round=length) if length else Request
    samplers = [Sampler(Sampling(seed=int(random.integers(2**32)))) for _ in prompts]
    requests = [
        kind(tokens=prompt, limit=len(prompt) + 1 + steps, taken=len(prompt) - LONGEST_LEAD, sampler=sampler)
        for prompt, sampler in zip(prompts, samplers, strict=True)
    ]
    model._worker.submit(*requests)
    for request in requests:
        model._worker.wait(request, request.texts.__len__)
    started = time.perf_counter()
    for request in requests:
        request.taken = math.inf
    return len(requests) * steps / (_finish(model, requests) - started), requests[-1]


def _finish(model: Model, requests: list[Request]) -> float:
    for request in requests:
        model._worker.finish(request)
    return time.perf_counter()
