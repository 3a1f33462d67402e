"""Many callers on one model."""

import asyncio
import itertools
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

import bitlane as bl
from bitlane.engine.sequence import LONGEST_LEAD
from bitlane.errors import BitlaneError

OPTIONS = {"max_tokens": 40, "seed": 1, "presence_penalty": 1}


def from_threads(model, prompts):
    with ThreadPoolExecutor(len(prompts)) as pool:
        return list(pool.map(lambda tokens: "".join(model.generate(tokens, **OPTIONS)), prompts))


def interleaved(model, prompts):
    pieces = itertools.zip_longest(*(model.generate(tokens, **OPTIONS) for tokens in prompts), fillvalue="")
    return list(map("".join, zip(*pieces, strict=True)))


def from_asyncio(model, prompts):
    async def ask(tokens):
        return "".join([text async for text in model.generate(tokens, **OPTIONS)])

    async def ask_all():
        return await asyncio.gather(*map(ask, prompts))

    return asyncio.run(ask_all())


def at_once(model, prompts):
    return [reply.text for reply in model.generate_many(prompts, **OPTIONS)]


@pytest.mark.parametrize("ask", [from_threads, interleaved, from_asyncio, at_once])
def test_callers_share_steps_and_get_what_they_would_alone(endless, prompt, steps_of, kind, ask, monkeypatch):
    model, prompts = endless(kind), [prompt(5 + 30 * seed, seed) for seed in range(4)]
    alone = [model.generate(tokens, **OPTIONS).text for tokens in prompts]
    # Hold the first step until all have called, so that the test does not depend on who is faster.
    called, submit, read = threading.Semaphore(0), model._worker.submit, model._runner.read
    monkeypatch.setattr(model._worker, "submit", lambda *requests: (submit(*requests), called.release(len(requests))))
    missing = iter(prompts)
    monkeypatch.setattr(
        model._runner, "read", lambda *step: ([called.acquire(timeout=30) for _ in missing], read(*step))
    )
    steps = steps_of(model)
    assert ask(model, prompts) == alone
    assert max(len(spans) for _, spans in steps) == 4 and len(steps) < 50


def test_a_reply_has_all_of_its_text_however_much_was_read(endless):
    model = endless("llama")
    reply = model.generate("Hello", **OPTIONS)
    first = next(reply)
    assert reply.text == first + "".join(reply) == model.generate("Hello", **OPTIONS).text
    reply.close()
    assert (reply.finish_reason, len(reply.token_ids), reply.usage.completion_tokens) == ("length", 40, 40)


@pytest.mark.parametrize("how", ["closed", "dropped"])
def test_a_reply_that_is_closed_or_dropped_stops(endless, steps_of, how):
    model = endless("mamba")
    steps, reply = steps_of(model), model.generate("Hello", max_tokens=None, logit_bias={50: 100})
    read = "".join(itertools.islice(reply, 3))
    if how == "closed":
        reply.close()
        assert (reply.text, reply.token_ids, reply.finish_reason, list(reply)) == (read, [50] * 3, "cancelled", [])
    else:
        del reply
    before = len(steps)
    model.logits([1])
    assert len(steps) <= before + 3 and model._worker.load == (0, 0)


def test_another_thread_may_close_a_reply_that_is_being_waited_for(endless):
    reply = endless("mamba").generate("Hello", max_tokens=None)
    threading.Timer(0.05, reply.close).start()
    assert reply.finish_reason == "cancelled"


def test_a_paused_reply_holds_nobody_up_and_goes_on_later(endless, kind):
    model = endless(kind, parallel=1, context=512, state_slots=2)
    wanted = model.generate("Hello", max_tokens=400, seed=1).text
    paused = model.generate("Hello", max_tokens=400, seed=1)
    first = next(paused)
    assert model.generate("Other", max_tokens=490).usage.completion_tokens == 490
    assert len(paused._request.texts) < LONGEST_LEAD + 10
    assert first + "".join(paused) == wanted


def test_replies_that_are_read_in_any_order_all_end(endless, prompt):
    model = endless("qwen35", parallel=2)
    replies = [model.generate(prompt(9, seed), max_tokens=300) for seed in range(9)]
    assert [len(reply.token_ids) for reply in reversed(replies)] == [300] * 9


def test_closing_a_model_cancels_its_replies(data):
    with bl.load(data / "mamba.gguf", device="cpu") as model:
        reply = model.generate("Hello", max_tokens=None, logit_bias={50: 100})
        next(reply)
    assert reply.finish_reason == "cancelled"
    model.close()
    for call in (lambda: model.generate("Hello"), lambda: model.logits([1])):
        with pytest.raises(BitlaneError, match="closed"):
            call()


def test_a_failed_step_fails_its_requests_and_leaves_the_model_usable(endless, prompt, monkeypatch):
    model = endless("qwen35")
    wanted = model.generate(prompt(200), **OPTIONS).text

    def fail(*_):
        raise BitlaneError("the device failed")

    with monkeypatch.context() as patch, pytest.raises(BitlaneError, match="device failed"):
        patch.setattr(model._runner, "chosen", fail)
        list(model.generate(prompt(200), **OPTIONS))
    assert model.generate(prompt(200), **OPTIONS).text == wanted


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # an interrupted finalizer
@pytest.mark.parametrize("call", ["logits", "generate", "generate_many"])
def test_ctrl_c_at_any_point_leaves_the_model_usable(endless, call):
    model = endless("qwen35", context=64, threads=1)
    run = {
        "logits": lambda: model.logits([1, 2, 3]),
        "generate": lambda: "".join(model.generate([1, 2], max_tokens=2, seed=1)),
        "generate_many": lambda: [reply.token_ids for reply in model.generate_many([[1], [2]], max_tokens=2, seed=1)],
    }[call]
    wanted, bystander = run(), model.generate([1], max_tokens=50)
    bystander._request.taken = -LONGEST_LEAD  # so that it stays paused
    for point in itertools.count():
        events = itertools.count()

        def interrupt(frame, event, _, point=point, events=events):
            # Python looks for signals as a function starts, and after a call of a built-in.
            if event in ("call", "c_return") and next(events) == point:
                raise KeyboardInterrupt

        with suppress(KeyboardInterrupt):
            sys.setprofile(interrupt)
            run()
            sys.setprofile(None)
        with ThreadPoolExecutor(1) as other:
            assert np.array_equal(other.submit(run).result(30), wanted)
        if next(events) <= point:
            break
    assert len(bystander.token_ids) == 50
