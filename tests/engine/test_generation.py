"""What one reply is made of."""

import math

import numpy as np
import pytest

import bitlane as bl
from bitlane.errors import BitlaneError


def text(model, tokens, **options):
    return "".join(model.generate(tokens, **{"max_tokens": 12, "seed": 1} | options))


@pytest.mark.parametrize("on_host", [False, True])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"presence_penalty": 3},
        {"frequency_penalty": -0.4, "repeat_penalty": 1.5, "logit_bias": {50: 2.5, 7: -math.inf}},
    ],
    ids=str,
)
def test_greedy_generation_follows_the_logits(endless, prompt, kind, real_device, options, on_host):
    model, generated = endless(kind, real_device), []
    for _ in range(12):
        scores, counts = model.logits(prompt(20) + generated)[-1], np.bincount(generated, minlength=320)
        penalty = np.where(counts, options.get("repeat_penalty", 1), 1)
        scores = np.where(scores > 0, scores / penalty, scores * penalty)
        scores -= (counts > 0) * options.get("presence_penalty", 0) + counts * options.get("frequency_penalty", 0)
        for token, bias in options.get("logit_bias", {}).items():
            scores[token] += bias
        generated.append(int(scores.argmax()))
    reply = model.generate(prompt(20), max_tokens=12, temperature=0, logprobs=0 if on_host else None, **options)
    assert reply.token_ids == generated
    assert reply.text == b"".join(map(model._tokenizer.token_bytes, generated)).decode(errors="replace")


def test_logprobs_are_those_of_the_raw_logits(endless, prompt, real_device):
    model = endless("qwen35", real_device)
    reply = model.generate(prompt(70), max_tokens=5, logprobs=3, prompt_logprobs=0, temperature=3, logit_bias={9: 4})
    tokens = prompt(70) + reply.token_ids
    logits = model.logits(tokens[:-1]).astype(np.float64)
    expected = logits - np.log(np.exp(logits).sum(1, keepdims=True))
    scored = reply.prompt_logprobs + reply.logprobs
    assert [entry.token_id for entry in scored] == tokens[1:]
    np.testing.assert_allclose([entry.logprob for entry in scored], expected[range(74), tokens[1:]], atol=0.03)
    for entry, row in zip(reply.logprobs, expected[69:], strict=True):
        np.testing.assert_allclose(list(entry.top.values()), np.sort(row)[:-4:-1], atol=0.03)
        np.testing.assert_allclose(list(entry.top.values()), row[list(entry.top)], atol=0.03)
    assert model.generate(prompt(3), max_tokens=1).logprobs is None
    assert len(model.generate(prompt(3), max_tokens=0, prompt_logprobs=1).prompt_logprobs) == 2


def test_a_seed_repeats_however_many_candidates_there_are(endless):
    model = endless("qwen35")
    for top_k in (40, 0):
        assert text(model, "Hello", top_k=top_k) == text(model, "Hello", top_k=top_k)
        assert text(model, "Hello", top_k=top_k) != text(model, "Hello", top_k=top_k, seed=2)


def test_generation_ends_at_a_stop_string_or_an_end_token(endless):
    model = endless("qwen35")
    whole = text(model, "Hello", max_tokens=40)
    stop = next(letter for letter in whole[5:] if letter.isascii())
    reply = model.generate("Hello", max_tokens=40, seed=1, stop=[stop])
    assert (reply.text, reply.finish_reason) == (whole.partition(stop)[0], "stop")
    model._tokenizer.end_ids = frozenset(range(320))
    reply = model.generate("Hello")
    assert (reply.text, reply.token_ids, reply.finish_reason) == ("", [], "stop")


def test_a_full_context_stops_with_a_message(endless, prompt, caplog):
    reply = endless("llama", context=20).generate(prompt(15), max_tokens=None)
    assert (reply.usage.completion_tokens, reply.finish_reason) == (6, "length")
    assert "context of 20 tokens is full" in caplog.text


def test_only_generate_has_a_limit_by_default(endless):
    model = endless("llama", context=400)
    model._runner.file.metadata["tokenizer.chat_template"] = "{{ messages[0].content }}"
    hello = [{"role": "user", "content": "Hello"}]
    assert model.generate("Hello").usage.completion_tokens == 128
    assert model.generate("Hello", max_tokens=0).token_ids == []
    for reply in (model.chat(hello), *model.chat_many([hello, hello])):
        assert reply.usage.prompt_tokens + reply.usage.completion_tokens == 401


def test_tokenize_gives_what_generate_reads(endless):
    model = endless("qwen35")
    assert model.detokenize(model.tokenize("Héllo, world")) == "Héllo, world"
    for given in ("Hello", ""):
        assert text(model, given) == text(model, model.tokenize(given))
        assert model.generate(given, max_tokens=1).usage.prompt_tokens == len(model.tokenize(given))


@pytest.mark.parametrize(
    "options",
    [{"max_tokens": -2}, {"temperature": -1}, {"temperature": 10**400}, {"presence_penalty": math.nan}, {"stop": [""]},
     {"frequency_penalty": "1"}, {"repeat_penalty": 0}, {"logit_bias": {320: 1}}, {"logit_bias": {1: math.inf}},
     {"logit_bias": [1]}, {"logprobs": -1}, {"prompt_logprobs": 0.5}, {"temprature": 1}],
    ids=lambda options: f"{options!s:.30}",
)  # fmt: skip
def test_bad_options_are_refused_at_the_call(load, options):
    with pytest.raises(BitlaneError, match=next(iter(options))):
        load("llama", context=64).generate("Hello", **options)


def test_a_model_without_a_template_starts_no_process_to_say_so(load, monkeypatch):
    model = load("llama", context=64)
    monkeypatch.setattr("subprocess.Popen", None)
    with pytest.raises(BitlaneError, match="no chat template"):
        model.chat([{"role": "user", "content": "Hello"}])


def test_bad_prompts_are_refused_at_the_call(load, steps_of):
    model = load("llama", context=64)
    steps = steps_of(model)
    with pytest.raises(BitlaneError, match="no chat template"):
        model.chat([{"role": "user", "content": "Hello"}])
    with pytest.raises(BitlaneError, match="a list of prompts"):
        model.generate_many("Hello")
    with pytest.raises(BitlaneError, match="context"):
        model.generate_many(["Hello", [1] * 65])
    assert not steps and model.generate_many([]) == []


def test_numpy_integers_count_as_integers(data):
    model = bl.load(data / "llama.gguf", device="cpu", context=np.int16(64), parallel=np.uint8(2), threads=np.int64(1))
    options = {"max_tokens": np.uint8(3), "top_k": np.int32(5), "seed": np.int64(7), "logprobs": np.int8(2)}
    plain = {name: int(value) for name, value in options.items()}
    assert model.generate(np.uint8([1, 2]), **options).logprobs == model.generate([1, 2], **plain).logprobs
