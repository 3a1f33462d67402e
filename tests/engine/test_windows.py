"""Layers with a sliding window keep only the pages that they can still see."""

import numpy as np
import pytest

from bitlane.harness.explain import explain


def cache_bytes(model):
    return explain(model._runner)["decode"]["memory_bytes"]["cpu"]["cache"]


def test_only_global_layers_grow_with_the_context(load):
    short, long = (cache_bytes(load("gemma3", context=context, parallel=1)) for context in (1024, 4096))
    assert long - short == (4096 - 1024) * 2 * 48 * 2  # of its seven layers one is global, with one head of 48


@pytest.mark.parametrize("name", ["gemma4", "gpt-oss"])
def test_pages_that_are_used_again_change_no_bit(load, prompt, real_device, name):
    few, all_pages = (load(name, real_device, context=1024, parallel=n, micro_batch=512) for n in (1, 2))
    assert few._runner.limits.window_pages < 1000 / 64 < all_pages._runner.limits.window_pages
    np.testing.assert_array_equal(few.logits(prompt(1000)), all_pages.logits(prompt(1000)))


@pytest.mark.parametrize("draft", [None, "ngram", "gemma3.gguf"])
def test_a_next_turn_resumes_and_gives_what_a_fresh_model_does(endless, prompt, data, draft):
    def reply(model, tokens, count):
        return model.generate(tokens, max_tokens=count, temperature=0)

    draft = data / draft if draft == "gemma3.gguf" else draft
    used, fresh = endless("gemma4", context=2048, parallel=1, draft=draft), endless("gemma4", context=2048, parallel=1)
    first = prompt(900)
    answer = reply(used, first, 600).token_ids
    assert answer == reply(fresh, first, 600).token_ids
    turn = reply(used, [*first, *answer[:30]], 8)
    assert turn.usage.cached_tokens == 896
    assert turn.token_ids == reply(endless("gemma4", context=2048), [*first, *answer[:30]], 8).token_ids
