"""/v1/completions and the tokenizer's endpoints, as the openai package and lm-eval use them."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest


@pytest.fixture
def create(random_server):
    return lambda prompt, **fields: random_server.openai.completions.create(
        model="any", prompt=prompt, extra_body=fields
    )


@pytest.fixture(scope="module")
def reference(data):
    with np.load(data / "qwen35.npz") as stored:
        logits = stored["logits"].astype(np.float64)
        return stored["tokens"].tolist(), logits - np.log(np.exp(logits).sum(1, keepdims=True))


@pytest.mark.parametrize("new", [0, 1])
def test_every_prompt_token_has_its_score_cached_or_not(create, reference, new):
    tokens, expected = reference
    create(tokens, max_tokens=1)
    choices = create([tokens, tokens[:70]], echo=True, logprobs=1, max_tokens=new, temperature=0.3).choices
    for choice, length in zip(choices, (len(tokens), 70), strict=True):
        scores, tops = choice.logprobs.token_logprobs, choice.logprobs.top_logprobs
        assert (
            len(scores) == len(tops) == len(choice.logprobs.tokens) == len(choice.logprobs.text_offset) == length + new
        )
        assert scores[0] is None and tops[0] is None
        np.testing.assert_allclose(scores[1:length], expected[range(length - 1), tokens[1:length]], atol=0.03)
        np.testing.assert_allclose(
            [max(top.values()) for top in tops[1:length]], expected[: length - 1].max(1), atol=0.03
        )


def test_a_greedy_token_has_exactly_the_top_score(create):
    scores = create("The", temperature=0, logprobs=3, max_tokens=8).choices[0].logprobs
    assert scores.token_logprobs == [max(top.values()) for top in scores.top_logprobs]


def test_an_end_token_has_its_entry_too(server, script):
    """lm-eval drops the last entry, which would otherwise be the prompt's."""
    fields = {"prompt": "ab", "echo": True, "logprobs": 1, "max_tokens": 1, "logit_bias": {258: 100}}
    (choice,) = server.ask("/v1/completions", fields).json["choices"]
    assert (choice["text"], choice["logprobs"]["tokens"]) == ("ab", ["a", "b", "<|im_end|>"])


def test_a_stream_joins_to_the_whole(server):
    options = {"model": "any", "prompt": "é ", "echo": True, "logprobs": 0, "max_tokens": 6}
    (whole,) = server.openai.completions.create(**options).choices
    pieces = [chunk.choices[0] for chunk in server.openai.completions.create(**options, stream=True)]
    assert "".join(piece.text for piece in pieces) == whole.text == "é They greet.\n</think>\n\nHello, world é!"
    assert [token for piece in pieces[:-1] for token in piece.logprobs.tokens] == whole.logprobs.tokens
    assert whole.logprobs.tokens[:4] == ["bytes:\\xc3", "bytes:\\xa9", " ", "Th"]
    assert whole.logprobs.text_offset[:5] == [0, 0, 1, 2, 4] and pieces[-1].finish_reason == "length"


def test_ignore_eos(server):
    fields = {"prompt": "a", "max_tokens": 30, "ignore_eos": True, "logit_bias": {ord("a"): 40}}
    assert server.ask("/v1/completions", fields).json["usage"]["completion_tokens"] == 30


def test_a_seed_repeats_choices_that_differ(create):
    first, second = ([choice.text for choice in create("The", n=3, seed=-7, max_tokens=20).choices] for _ in range(2))
    assert first == second and len(set(first)) == 3


@pytest.mark.parametrize(
    "option",
    [
        {"temperature": 5},
        {"top_k": 2},
        {"top_p": 0.1},
        {"min_p": 0.9},
        {"presence_penalty": -2},
        {"frequency_penalty": -2},
    ]
    + [{name: 0.2} for name in ("repeat_penalty", "repetition_penalty")],
    ids=str,
)
def test_each_sampling_option_is_honoured(create, option):
    usual = {"seed": 1, "max_tokens": 40, "ignore_eos": True}
    assert create("The", **usual, **option).choices[0].text != create("The", **usual).choices[0].text


def test_a_limit_past_the_context_is_clamped(create):
    completion = create([5] * 500, max_tokens=10**6, ignore_eos=True)
    assert completion.choices[0].finish_reason == "length" and 12 <= completion.usage.completion_tokens <= 13


def test_a_prefix_is_shared_across_clients(create):
    start = random.Random(3).choices(range(3, 300), k=200)
    usages = [create([*start, last, last], max_tokens=1).usage for last in (7, 8, 9)]
    assert usages[0].prompt_tokens_details.cached_tokens == 0 and usages[2].prompt_tokens_details.cached_tokens >= 192


def test_replies_in_a_crowd_are_as_when_alone(create):
    generator = random.Random(0)
    prompts = [generator.choices(range(3, 300), k=generator.randrange(1, 200)) for _ in range(24)]

    def text(prompt):
        return create(prompt, temperature=0, max_tokens=24).choices[0].text

    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(text, prompts)) == list(map(text, prompts))


def test_the_tokenizer_has_both_servers_fields(server):
    info = server.ask("/tokenizer_info").json
    assert info["eos_token"] == "<|im_end|>" and "enable_thinking" in info["chat_template"]
    for field in ("prompt", "content"):
        assert server.ask("/tokenize", {field: "é<|im_end|>"}).json["tokens"] == [0xC3, 0xA9, 258]
        assert server.ask("/detokenize", {"tokens": [0xC3, 0xA9, 258]}).json[field] == "é<|im_end|>"
    pieces = server.ask("/tokenize", {"content": "é<|im_end|>", "parse_special": False, "with_pieces": True}).json
    assert pieces["tokens"][1:3] == [{"id": 0xA9, "piece": [0xA9]}, {"id": ord("<"), "piece": "<"}]


def test_the_model_is_named_after_its_file(random_server):
    (model,) = random_server.openai.models.list()
    assert model.id == random_server.openai.models.retrieve("qwen35.gguf").id == "qwen35.gguf"
