"""Prompts that start as earlier ones did."""

import pytest

from bitlane.engine.prefix_cache import WAYPOINT_SPACING
from bitlane.ops.batch import PAGE

GREEDY_OR_NOT = pytest.mark.parametrize("temperature", [0, 1])


def tokens_read(reply):
    return reply.usage.prompt_tokens - reply.usage.cached_tokens


def test_later_calls_give_what_a_fresh_model_does(endless, prompt, kind):
    model, start = endless(kind), prompt(330)
    for tokens in (start, start, start + prompt(30, 1), start[:-20], start[:128], prompt(20, 2), []):
        used, fresh = (m.generate(tokens, max_tokens=12, seed=1, logprobs=1) for m in (model, endless(kind)))
        assert used.logprobs == fresh.logprobs


@GREEDY_OR_NOT
@pytest.mark.parametrize("together", [False, True])
@pytest.mark.parametrize("shared", [1983, 2000, 2047])
def test_a_system_prompt_is_read_at_most_twice(endless, prompt, kind, real_device, shared, together, temperature):
    model, options = endless(kind, real_device), {"max_tokens": 3, "temperature": temperature}
    prompts = [[*prompt(shared), seed, *prompt(99, seed)] for seed in range(20)]
    replies = model.generate_many(prompts, **options) if together else (model.generate(p, **options) for p in prompts)
    assert sum(map(tokens_read, replies)) <= 2 * shared + 20 * 100


@GREEDY_OR_NOT
@pytest.mark.parametrize("drops_thinking", [False, True])
@pytest.mark.parametrize("parallel", [1, None])
def test_chats_that_take_turns_read_little_again(endless, prompt, parallel, drops_thinking, temperature):
    model = endless("qwen35", parallel=parallel, pool_tokens=8 * 4096)
    chats, opening = [prompt(1100, seed) for seed in range(8)], [3, 4, 5, 6, 7]
    for turn in range(4):
        for index, chat in enumerate(chats):
            chat += prompt(50 + index, turn)
            reply = model.generate(chat + opening, max_tokens=90, temperature=temperature)
            assert not turn or tokens_read(reply) - (50 + index) <= 90 + 2 * PAGE
            chat += [3, 4, *reply.token_ids[40:]] if drops_thinking else opening + reply.token_ids


def test_only_a_request_that_must_repeat_reads_the_last_reply_again(endless, prompt, kind):
    def next_turn(model, **options):
        chat = prompt(10) + model.generate(prompt(10), max_tokens=300, **options).token_ids + prompt(5)
        return model.generate(chat, max_tokens=1, **options).usage.cached_tokens

    assert next_turn(endless(kind)) == next_turn(endless(kind, repeatable=False), seed=1) == 256
    assert next_turn(endless(kind), seed=1) == next_turn(endless(kind), temperature=0) == 0


@GREEDY_OR_NOT
@pytest.mark.parametrize("slots", [14, None])
@pytest.mark.parametrize("edit", [6990, 6100, 4607, 2910])
def test_an_edit_reads_little_again(endless, prompt, real_device, edit, slots, temperature):
    model, chat = endless("mamba", real_device, state_slots=slots, context=8192), prompt(7000)
    model.generate_many([prompt(200, seed) for seed in range(1, 60)], max_tokens=1)  # others were here before
    for end in (700, 1900, 2000, 5100, 5500, 6200, 6300, 7000):  # turn by turn
        model.generate(chat[:end], max_tokens=70, temperature=temperature).wait()
    edited = chat[:edit] + [7] * 10
    reply = model.generate(edited, max_tokens=1, temperature=temperature, logprobs=0)
    assert edit - reply.usage.cached_tokens < WAYPOINT_SPACING
    fresh = model.generate(edited + reply.token_ids, max_tokens=0, prompt_logprobs=0).prompt_logprobs[-1]
    assert reply.logprobs[0].logprob == pytest.approx(fresh.logprob, abs=0.03)
