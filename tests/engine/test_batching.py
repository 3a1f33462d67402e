"""Sequences that share steps get the logits that they would alone."""

import math

import numpy as np
import pytest

from bitlane.engine.engine import Engine
from bitlane.engine.request import Request
from bitlane.errors import BitlaneError
from bitlane.harness.check import nmse
from bitlane.ops import Family

MODELS = {**dict.fromkeys(["llama", "qwen3", "qwen35", "qwen35moe", "lfm2", "mamba"], 1e-4), "qwen35-mixed": 6e-3}


def forced(tokens, prompt_length, **options):
    """A request whose reply is given, and the logits that it gets, by position."""
    seen = {}
    keep = lambda position, logits: seen.update(enumerate(logits, position))  # noqa: E731
    return Request(tokens=list(tokens), limit=len(tokens), prompt_length=prompt_length, on_logits=keep, **options), seen


def run_crowd(runner, tokens, others):
    """With a pool of four pages, where the first, whose reader is late, has to give way.

    Returns the requests that read `tokens`, each with its logits.
    """
    arrivals = {
        0: [forced(tokens[:100], 50, repeatable=True, taken=0), forced(others[:4], 2)],
        2: [forced(tokens[:80], 63, repeatable=True), forced(others[:60], 20)],
        5: [forced(tokens[:104], 100)],
        40: [forced(tokens[:124], 120), forced(tokens[:110], 108, repeatable=True), forced(tokens[:5], 1)],
    }
    engine, cancelled = Engine(runner), arrivals[2][1][0]
    for turn in range(1000):
        for request, _ in arrivals.get(turn, ()):
            engine.add(request)
        if turn == 4:
            engine.cancel(cancelled)
        if turn == 20:
            arrivals[0][0][0].taken = math.inf
        if not engine.step() and turn > 40:
            break
    assert not engine.requests
    return [
        (request, seen) for group in arrivals.values() for request, seen in group if request.tokens[:5] == tokens[:5]
    ]


@pytest.mark.simulates("qwen35", "lfm2", "mamba")
@pytest.mark.parametrize("name", MODELS)
def test_sequences_join_leave_share_prefixes_and_are_set_aside(load, expected, device, name):
    tokens, logits = expected(name)
    runner = load(name, device, strict=True, context=192, pool_tokens=256, parallel=16)._runner
    crowd = run_crowd(runner, tokens, tokens[::-1])
    assert any(request.was_set_aside for request, _ in crowd) and any(request.resumed for request, _ in crowd)
    for request, seen in crowd:
        assert request.outcome == "length" and sorted(seen) == list(range(request.resumed, len(request.tokens)))
    rows = [(row, logits[position]) for _, seen in crowd for position, row in seen.items()]
    assert nmse(*map(np.array, zip(*rows, strict=True))) < MODELS[name]


@pytest.mark.parametrize("name", ["qwen35", "lfm2", "mamba"])
def test_the_plain_ops_take_many_sequences_too(load, expected, name):
    tokens, logits = expected(name)
    runner = load(name, strict=True, fuse=False, context=192, pool_tokens=256)._runner
    for _, seen in run_crowd(runner, tokens, tokens[::-1]):
        assert nmse(np.array(list(seen.values())), logits[list(seen)]) < MODELS[name]


def poison(model, token):
    """Makes the embedding of one token NaN, and leaves the head alone."""
    runner = model._runner
    table, device = runner.decoder.embed.table, runner.programs.first
    values = device.download(table).copy()
    values[token] = np.nan
    runner.decoder.embed.table = device.upload(values)
    runner.programs._built.clear()


@pytest.mark.simulates("qwen35moe")
@pytest.mark.parametrize("name", ["llama", "qwen35moe", "lfm2", "mamba"])
def test_a_nan_in_one_sequence_reaches_no_other(load, expected, device, name):
    tokens, logits = expected(name)
    model, bad = (
        load(name, device, context=128, pool_tokens=384, parallel=8),
        next(i for i in range(320) if i not in tokens),
    )
    poison(model, bad)
    engine = Engine(model._runner)
    # One shares a page with the healthy ones, and one meets its NaN in a reply. Later ones get their pages and slots.
    sick = [
        Request(tokens=[*tokens[:64], bad, *tokens[:34]], limit=110),
        Request(tokens=[5, 6, bad, 7], limit=9, prompt_length=2),
    ]
    waves = [[forced(tokens[:9], 3), forced(tokens[:100], 98)], [forced(tokens[:n], n - 2) for n in (4, 7, 12)]]
    for wave in ([*sick, *(request for request, _ in waves[0])], [request for request, _ in waves[1]]):
        for request in wave:
            engine.add(request)
        while engine.step():
            pass
    assert all(isinstance(request.outcome, BitlaneError) and "NaN" in str(request.outcome) for request in sick)
    assert waves[0][1][0].resumed == 64
    for request, seen in (*waves[0], *waves[1]):
        assert request.outcome == "length"
        assert nmse(np.array(list(seen.values())), logits[list(seen)]) < MODELS[name]


def test_a_prompt_is_read_in_one_pass_and_replies_share_steps(endless, prompt, steps_of, real_device):
    model = endless("qwen35", real_device)
    steps = steps_of(model)
    model.generate_many([prompt(300), prompt(17, 1), prompt(90, 2)], max_tokens=5)
    lengths = [(family, [span.length for span in spans]) for family, spans in steps]
    assert lengths == [(Family.PREFILL, [300, 17, 90]), *[(Family.DECODE, [1, 1, 1])] * 4]


def test_tokens_that_stay_on_the_gpu_are_those_that_the_host_would_give(endless, prompt, gpu):
    model = endless("qwen35", gpu, context=64, parallel=4)
    assert model._runner.runs_ahead

    def tokens(**options):
        replies = [
            model.generate(prompt(3 + n, n), max_tokens=3 + 2 * n, seed=n, presence_penalty=2, **options)
            for n in range(3)
        ]
        return [reply.token_ids for reply in replies]

    assert tokens() == tokens(logprobs=0)
