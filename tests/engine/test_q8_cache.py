"""The 8-bit cache in whole models. The kernels' own cases are in harness/cases."""

import numpy as np
import pytest

import bitlane as bl
from bitlane.harness.check import nmse
from bitlane.harness.explain import explain

BOUND = 6e-3  # that of the quantized model, whose activations have 8 bits too


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "plain"])
@pytest.mark.parametrize("name", ["llama", "qwen35", "gemma4", "gpt-oss"])
@pytest.mark.parametrize("cache_type", ["q8_0", ("q8_0", "f16"), ("f16", "q8_0")], ids=str)
def test_logits_stay_close(load, expected, real_device, name, cache_type, fuse):
    tokens, logits = expected(name)
    model = load(name, real_device, cache_type=cache_type, fuse=fuse, strict=True, context=256, micro_batch=37)
    assert 1e-7 < nmse(model.logits(tokens), logits) < BOUND


def test_the_gpu_kernels_lose_as_much_as_the_definitions(load, expected):
    """Float16 sends a few values to the next level, so the two round alike in size and not in place."""
    tokens, logits = (whole[:9] for whole in expected("llama"))
    settings = {"cache_type": "q8_0", "context": 256, "micro_batch": 37, "strict": True}
    gpu, reference = (nmse(load("llama", on, **settings).logits(tokens), logits) for on in ("gpu-sim", "reference"))
    assert gpu == pytest.approx(reference, rel=0.25)


def test_it_takes_at_most_54_percent(load):
    small, large = (
        explain(load("qwen3", cache_type=type, context=256, parallel=1)._runner)["decode"]["memory_bytes"]["cpu"]
        for type in ("q8_0", "f16")
    )
    assert 0.5 < small["cache"] / large["cache"] <= 0.54


def test_a_reply_has_the_same_bits_in_any_company(endless, prompt, real_device):
    def logprobs(prompts, **settings):
        model = endless("qwen35", real_device, cache_type="q8_0", context=256, **settings)
        return model.generate_many(prompts, max_tokens=9, temperature=0, logprobs=2)[-1].logprobs

    assert logprobs([prompt(140)], threads=1) == logprobs([prompt(9, 1), prompt(70, 2), prompt(140)], micro_batch=64)


@pytest.mark.parametrize("cache_type", ["q4_0", 8, None, ["q8_0"], np.float16], ids=str)
def test_other_types_are_refused(data, cache_type):
    with pytest.raises(bl.BitlaneError, match="give f16 or q8_0"):
        bl.load(data / "llama.gguf", cache_type=cache_type)
