"""A seed or temperature 0 gives the same bits, whatever else the model does."""

from pathlib import Path

import pytest

from bitlane.backends.gpu.sim import GpuSim
from bitlane.engine.engine import Engine
from bitlane.engine.request import Request
from bitlane.text.sampling import Sampler, Sampling

MODELS = sorted(path.stem for path in Path(__file__).parents[1].glob("data/*.gguf"))
SEEDED = Sampling(seed=7, logprobs=3)


def answer(model, tokens, others=(), length=6, *, pushed_out=False):
    """The log-probabilities of a seeded reply, among other prompts that come before and after it."""
    engine = Engine(model._runner)
    request = Request(tokens=list(tokens), limit=len(tokens) + length, repeatable=True, sampler=Sampler(SEEDED))
    crowd = [Request(tokens=list(other), limit=len(other) + 2 + index % length) for index, other in enumerate(others)]
    for each in (*crowd[::2], request, *crowd[1::2]):
        engine.add(each)
    while engine.step():
        if pushed_out and len(request.logprobs) >= length // 2 and not request.was_set_aside:
            engine.scheduler._set_aside(request)
    assert len(request.logprobs) == length and request.was_set_aside == pushed_out
    return request.logprobs, request.resumed


@pytest.mark.simulates("qwen35moe", "mamba")
@pytest.mark.parametrize("name", MODELS)
def test_an_answer_is_the_same_alone_in_a_crowd_and_after_any_history(load, prompt, device, name):
    is_slow, tokens = isinstance(device, GpuSim), prompt(140)
    model = load(name, device, context=256, parallel=64, strict=True)
    expected, _ = answer(model, tokens)
    assert answer(model, tokens, [prompt(1 + n % 5, n) for n in range(1, 11 if is_slow else 64)])[0] == expected
    assert answer(model, tokens, [tokens[:110] + prompt(9, 1)], pushed_out=True) == (expected, 64)
    if not is_slow:
        assert answer(model, tokens, [prompt(200, n) for n in range(1, 9)])[0] == expected


@pytest.mark.parametrize("name", MODELS)
def test_an_answer_is_the_same_for_any_threads_parallel_and_micro_batch(load, prompt, real_device, name):
    settings = [(1, 1, 512), (2, 3, 64), (3, 16, 128), (8, 2, 512)]
    answers = [
        answer(load(name, real_device, context=256, threads=threads, parallel=parallel, micro_batch=rows), prompt(140))
        for threads, parallel, rows in settings
    ]
    assert all(each == answers[0] for each in answers)
