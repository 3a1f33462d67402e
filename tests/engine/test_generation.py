from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from bitlane.engine import buckets
from bitlane.engine.history import LEAST_RESUMED
from bitlane.engine.snapshots import SNAPSHOTS, SPACING
from bitlane.errors import BitlaneError
from bitlane.harness.check import nmse

KINDS = ["llama", "qwen35", "mamba"]  # a cache, both, and a recurrent state
BYTE_TOKENS = range(40, 120)


@pytest.fixture
def endless(load):
    """A model that never ends its text, as random weights otherwise may at any token."""

    def loaded(*args, **settings):
        model = load(*args, **settings)
        model._tokenizer.end_ids = frozenset()
        return model

    return loaded


def prompt(length, seed=0):
    return np.random.default_rng(seed).choice(BYTE_TOKENS, length).tolist()


def text(model, tokens, **options):
    return "".join(model.generate(tokens, **{"max_tokens": 12, "seed": 1} | options))


def spelled(model, tokens):
    return b"".join(map(model._tokenizer.token_bytes, tokens)).decode(errors="replace")


@pytest.mark.parametrize("penalty", [0, 3])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", KINDS)
def test_greedy_generation_follows_the_logits(endless, name, where, penalty):
    model, generated = endless(name, where), []
    for _ in range(12):
        scores = model.logits(prompt(9) + generated)[-1]
        scores[generated] -= penalty
        generated.append(int(scores.argmax()))
    assert text(model, prompt(9), temperature=0, presence_penalty=penalty) == spelled(model, generated)


def test_a_seed_repeats_however_many_candidates_there_are(endless):
    model = endless("qwen35")
    for top_k in (40, 0):
        assert text(model, "Hello", top_k=top_k) == text(model, "Hello", top_k=top_k)
        assert text(model, "Hello", top_k=top_k) != text(model, "Hello", top_k=top_k, seed=2)


def test_generation_ends_at_a_stop_string_or_an_end_token(endless):
    model = endless("qwen35")
    whole = text(model, "Hello", max_tokens=40)
    stop = next(letter for letter in whole[5:] if letter.isascii())
    assert text(model, "Hello", max_tokens=40, stop=[stop]) == whole.partition(stop)[0]
    model._tokenizer.end_ids = frozenset(range(320))
    assert text(model, "Hello") == ""


def test_a_full_context_stops_with_a_message(endless, caplog):
    model = endless("llama", context=20)
    text(model, prompt(15), max_tokens=None)
    assert model._history.tokens_read == 20
    assert "context of 20 tokens is full" in caplog.text


def test_bad_options_are_refused_at_the_call(load):
    model = load("llama")
    for options in ({"max_tokens": -2}, {"temperature": -1}, {"presence_penalty": float("nan")}, {"stop": [""]}):
        with pytest.raises(BitlaneError, match=next(iter(options))):
            model.generate("Hello", **options)
    with pytest.raises(BitlaneError, match="no chat template"):
        model.chat([{"role": "user", "content": "Hello"}])


@pytest.mark.parametrize("name", KINDS)
def test_later_calls_give_what_a_fresh_model_does(endless, name):
    model, start = endless(name), prompt(LEAST_RESUMED + 70)
    for tokens in (start, start, start + prompt(30, 1), start[:-20], prompt(20, 2), []):
        assert text(model, tokens) == text(endless(name), tokens)


def test_a_short_shared_prefix_changes_no_bit(endless):
    model, fresh = endless("qwen35-mixed"), endless("qwen35-mixed")
    text(model, prompt(70)[:45])
    assert text(model, prompt(70)) == text(fresh, prompt(70))
    np.testing.assert_array_equal(model._runner.scores(), fresh._runner.scores())


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", KINDS)
def test_an_edit_rereads_little(endless, name, where):
    model, chat = endless(name, where), prompt(4000)
    for end in (700, 1900, 2000, 3100, 3500, 4000):  # turn by turn
        text(model, chat[:end], max_tokens=2)
    for edit in (3990, 3300, 1000):
        edited = chat[:edit] + [7] * 10
        before = model._history.tokens_read
        text(model, edited, max_tokens=1)
        assert model._history.tokens_read - before <= (0 if name == "llama" else SPACING) + 10
        assert nmse(model._runner.scores(), endless(name, where).logits(edited)[-1]) < 1e-4


def test_snapshots_are_bounded_and_stay_close_near_the_end(endless):
    model = endless("mamba")
    text(model, prompt(20_000), max_tokens=600)
    positions = sorted(model._runner.snapshots._slots)
    assert len(positions) == SNAPSHOTS
    assert max(np.diff([position for position in positions if position > 16_000])) <= SPACING


@pytest.mark.parametrize("name", KINDS)
def test_generations_may_be_interleaved_or_abandoned(endless, name):
    model = endless(name)
    alone = [text(model, prompt(9, seed), presence_penalty=1) for seed in range(2)]
    first, second = (model.generate(prompt(9, seed), max_tokens=12, seed=1, presence_penalty=1) for seed in range(2))
    abandoned = model.generate(prompt(30, 3))
    starts = next(first), next(second), next(abandoned)
    assert [starts[0] + "".join(first), starts[1] + "".join(second)] == alone


def test_an_interrupted_step_leaves_the_model_usable(endless, monkeypatch):
    model = endless("qwen35")
    tokens = prompt(LEAST_RESUMED + 1)
    wanted = text(model, tokens)
    start = model._runner.start

    def interrupted(*args):
        start(*args)
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(model._runner, "start", interrupted)
        text(model, tokens)
    assert text(model, tokens) == wanted


def test_threads_take_turns(endless):
    model = endless("qwen35")
    alone = [text(model, prompt(9, seed)) for seed in range(6)]
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(lambda seed: text(model, prompt(9, seed)), range(6))) == alone


@pytest.mark.parametrize("micro_batch", [1, 37, 512])
def test_any_length_is_cut_into_buckets(micro_batch):
    sizes = set(buckets.every_size(micro_batch))
    assert len(sizes) <= 2 * micro_batch.bit_length()
    for length in range(1200):
        assert sum(buckets.cut(length, micro_batch)) == length
        assert sizes >= set(buckets.cut(length, micro_batch))
