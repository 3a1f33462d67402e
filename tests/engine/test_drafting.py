"""Drafters give the drafts that the reference does, and never change a token."""

import asyncio
import json
import logging
from pathlib import Path

import pytest

import bitlane as bl
from bitlane.backends.gpu.sim import GpuSim
from bitlane.engine.draft_lengths import DraftLengths
from bitlane.engine.request import Request
from bitlane.ops import Family

DRAFTERS = Path(__file__).parents[1] / "data/drafters"
REFERENCE = json.loads((DRAFTERS / "drafts.json").read_text())
# Each target with a drafter that suits it. A plain model may have a state of its own.
PAIRS = [
    *((case["target"], DRAFTERS / f"{name}.gguf") for name, case in REFERENCE.items()),
    ("qwen35", DRAFTERS.parent / "qwen35moe.gguf"),
    *((name, DRAFTERS.parent / f"{name}.gguf") for name in ("llama", "mamba", "qwen35-mixed")),
    *((name, "ngram") for name in ("qwen3", "qwen35-mixed")),
]
on_pairs = pytest.mark.parametrize(("target", "draft"), PAIRS, ids=lambda value: Path(value).stem)


@pytest.fixture
def drafts(monkeypatch):
    """Every draft that is verified from now on."""
    seen, verify = [], Request.verify
    monkeypatch.setattr(Request, "verify", lambda self, draft, drawn: seen.append(draft) or verify(self, draft, drawn))
    return seen


def check_against(expected, model, case, drafts):
    drafts.clear()
    reply = model.generate(case["prompt"], temperature=0, max_tokens=len(case["greedy"]))
    assert reply.token_ids == case["greedy"]
    assert drafts == expected["drafts"]
    assert {name: getattr(reply.usage, name) for name in expected["counts"]} == expected["counts"]


@pytest.mark.simulates("lfm2-dspark")
@pytest.mark.parametrize("name", REFERENCE)
def test_drafts_and_counts_are_those_of_the_reference(endless, drafts, device, name):
    target, length, cases = REFERENCE[name].values()
    model = endless(target, device, draft=DRAFTERS / f"{name}.gguf", draft_max=length, strict=True, context=192)
    for case in cases[: 1 if isinstance(device, GpuSim) else None]:
        check_against(case, model, case, drafts)


@pytest.mark.parametrize("settings", [{}, {"fuse": False}, {"device": "reference"}], ids=str)
def test_a_block_inside_the_file_is_used_unasked(endless, drafts, settings):
    _, length, (case, *_) = REFERENCE["mtp-qwen35"].values()
    check_against(case, endless("drafters/qwen35-mtp", draft_max=length, **settings), case, drafts)


def test_dspark_stops_where_it_is_unsure(endless, drafts, real_device):
    model = endless("lfm2", real_device, draft=DRAFTERS / "lfm2-dspark.gguf", draft_max=9, draft_confidence=0.5)
    for case in REFERENCE["lfm2-dspark"]["prompts"]:
        check_against(case["confident"], model, case, drafts)


def test_dspark_joins_and_copies_on_the_dsp(endless, drafts, hexagon):
    model = endless("lfm2", hexagon, draft=DRAFTERS / "lfm2-dspark.gguf", draft_max=9, fuse=False, strict=True)
    case = REFERENCE["lfm2-dspark"]["prompts"][0]
    check_against(case, model, case, drafts)
    placed = [placed for program in model._runner.programs._built.values() for placed in program.plan.placed]
    assert {p.device for p in placed if p.node.NAME in ("concat", "copy") and not p.densifies} == {hexagon}


@pytest.mark.parametrize("layers", [0, 2])
def test_a_drafter_stays_with_the_last_layer(endless, drafts, layers):
    _, length, (case, *_) = REFERENCE["mtp-qwen35"].values()
    model = endless("drafters/qwen35-mtp", "gpu-sim", gpu_layers=layers, draft_max=length, strict=True, context=192)
    assert model.generate(case["prompt"], temperature=0, max_tokens=16).token_ids == case["greedy"][:16]
    assert drafts[:2] == case["drafts"][:2]


def prompts_for(target, prompt):
    known = [case["prompt"] for pair in REFERENCE.values() if pair["target"] == target for case in pair["prompts"]]
    return [*known[:3], prompt(9) * 8, prompt(61, 1), prompt(1, 2)]


@on_pairs
@pytest.mark.parametrize("length", [3, None])
def test_no_token_changes_alone_or_in_a_batch(endless, prompt, real_device, target, draft, length):
    plain, drafting = (
        endless(target, real_device, draft=each, draft_max=length, context=256) for each in (None, draft)
    )
    prompts, accepted = prompts_for(target, prompt), 0
    for options in (
        {"temperature": 0},
        {"seed": 3, "temperature": 0.05, "logprobs": 2},
        {"seed": 4, "top_k": 0, "temperature": 0.02},
        {"seed": 5, "temperature": 0.02, "frequency_penalty": 0.01, "repeat_penalty": 1.02, "logit_bias": {9: 1}},
    ):
        expected = plain.generate_many(prompts, max_tokens=24, **options)
        alone = [drafting.generate_many([each], max_tokens=24, **options)[0] for each in prompts[::3]]
        together = drafting.generate_many(prompts, max_tokens=24, **options)
        for reply, twin in zip(alone + together, expected[::3] + expected, strict=True):
            assert (reply.token_ids, reply.logprobs) == (twin.token_ids, twin.logprobs)
            accepted += reply.usage.accepted
    assert accepted or length is None or "moe" in str(draft)


@pytest.mark.parametrize("name", REFERENCE)
def test_a_drafter_resumes_from_a_prefix_and_survives_a_small_pool(endless, name):
    target, length, (case, *_) = REFERENCE[name].values()
    settings = {"draft": DRAFTERS / f"{name}.gguf", "draft_max": length, "context": 192}
    longer, options = case["prompt"] + case["greedy"][:84], {"temperature": 0, "max_tokens": 12}
    model = endless(target, **settings)
    first, second = (model.generate_many([longer], **options)[0].usage for _ in range(2))
    assert (first.cached_tokens, second.cached_tokens) == (0, 64) and second.accepted == first.accepted > 3
    crowded = endless(target, pool_tokens=256, state_slots=5, **settings)
    replies = crowded.generate_many([case["prompt"]] * 4, temperature=0, max_tokens=96)
    assert all(reply.token_ids == case["greedy"] for reply in replies)


@pytest.mark.parametrize("name", ["llama", "qwen35", "gemma4"])
def test_a_reply_that_was_set_aside_catches_up_without_drafts(endless, prompt, steps_of, data, name):
    crowded = endless(name, draft=data / f"{name}.gguf", draft_max=3, context=192, pool_tokens=192)
    prompts, options, steps = [prompt(9), prompt(9, 1)], {"seed": 1, "max_tokens": 130}, steps_of(crowded)
    replies, expected = (model.generate_many(prompts, **options) for model in (crowded, endless(name, context=192)))
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in expected]
    assert any(span.length > 4 for family, spans in steps if family is Family.DECODE for span in spans)


def test_a_stop_string_or_an_end_token_within_a_draft_ends_the_reply(load):
    _, length, (case, *_) = REFERENCE["lfm2-dspark"].values()
    plain, drafting = (load("lfm2", draft=each, draft_max=length) for each in (None, DRAFTERS / "lfm2-dspark.gguf"))
    stop = plain.detokenize(case["greedy"][21:22])
    texts = [model.generate(case["prompt"], temperature=0, stop=stop).text for model in (plain, drafting)]
    assert texts[0] == texts[1] != ""
    drafting._tokenizer.end_ids = {case["greedy"][25]}
    assert drafting.generate(case["prompt"], temperature=0).token_ids == case["greedy"][:25]


def test_no_logprob_follows_a_stop_string_within_a_draft(endless):
    async def streamed(reply):
        return [logprob async for update in reply.updates() for logprob in update.logprobs]

    model = endless("llama", draft="ngram", draft_max=8)
    reply = model.generate([50] * 20, logit_bias={50: 1e9}, logprobs=0, stop=model.detokenize([50] * 3))
    assert asyncio.run(streamed(reply)) == reply.logprobs
    assert (len(reply.logprobs), reply.usage.rounds) == (3, 1)


def test_a_drafter_that_is_always_wrong_is_soon_left_alone(endless, prompt, steps_of):
    model = endless("lfm2", draft=DRAFTERS / "lfm2-dspark.gguf")
    usage = model.generate(prompt(20), max_tokens=600, seed=0, temperature=5).usage
    assert usage.completion_tokens == 600 and 0 < usage.rounds < 30
    steps = steps_of(model)
    model.generate_many([prompt(3)], max_tokens=2)
    assert [family for family, _ in steps] == [Family.PREFILL, Family.DECODE]


def test_a_cheap_drafter_that_is_always_wrong_stops_following_too(endless, prompt, monkeypatch):
    time = DraftLengths.time
    monkeypatch.setattr(DraftLengths, "time", lambda self, size, length, _: time(self, size, length, 1 + length))
    plain, drafting = (endless("lfm2", draft=draft) for draft in (None, DRAFTERS / "lfm2-dspark.gguf"))
    options = {"seed": 0, "temperature": 50, "top_k": 0, "top_p": 1, "min_p": 0}
    for tokens, is_followed in ((100, True), (600, False)):
        expected, reply = (model.generate(prompt(20), max_tokens=tokens, **options) for model in (plain, drafting))
        assert reply.token_ids == expected.token_ids
        assert reply._request.is_followed == is_followed


def test_a_draft_model_does_not_follow_steps_that_have_no_room_for_drafts(endless, prompt, data):
    prompts, options = [prompt(3, n) for n in range(64)], {"max_tokens": 9, "temperature": 0}
    plain, drafting = (endless("llama", draft=draft, parallel=64) for draft in (None, data / "llama.gguf"))
    expected, replies = (model.generate_many(prompts, **options) for model in (plain, drafting))
    assert [reply.token_ids for reply in replies] == [reply.token_ids for reply in expected]
    assert not any(reply._request.is_followed for reply in replies)


def test_a_length_past_the_block_is_clamped_with_a_line(load, caplog):
    with caplog.at_level(logging.WARNING, "bitlane"):
        model = load("qwen35", draft=DRAFTERS / "qwen35-dflash.gguf", draft_max=99)
    assert "drafts have 7 tokens" in caplog.text
    usage = model.generate([1, 2], max_tokens=9, logit_bias={5: 1e9}).usage
    assert usage.drafted >= 7


def test_a_drafter_shares_the_embedding_and_the_head(load):
    def weights(**settings):
        return {
            need.operand.buffer.name for need in load("qwen35", **settings)._runner.needs if need.source is not None
        }

    added = weights(draft=DRAFTERS / "mtp-qwen35.gguf") - weights()
    assert added and all(name.startswith("blk.4.") or name == "delay" for name in added)


@pytest.mark.parametrize(
    ("target", "draft", "cause"),
    [
        ("qwen35", "drafters/lfm2-dspark.gguf", "does not fit .*qwen35.gguf: its token"),
        ("qwen35-mixed", "drafters/qwen35-dflash.gguf", "does not fit .* 320 tokens"),
        ("qwen35moe", "drafters/mtp-qwen35.gguf", "does not fit .* MTP block of a qwen35 of 4 layers"),
        ("qwen35", "nothing.gguf", "cannot read .*nothing.gguf"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused_by_name(data, target, draft, cause):
    with pytest.raises(bl.BitlaneError, match=cause):
        bl.load(data / f"{target}.gguf", device="cpu", draft=data / draft)


@pytest.mark.parametrize("draft", ["ngram", DRAFTERS.parent / "qwen3.gguf"], ids=["ngram", "model"])
def test_a_schema_gives_the_same_text(load, draft):
    schema = {"type": "array", "items": {"enum": ["north", "south"]}, "minItems": 9, "maxItems": 9}
    plain, drafting = (load("qwen3", draft=each, draft_max=5) for each in (None, draft))
    expected, reply = (model.generate("Hi", schema=schema, seed=1, max_tokens=200) for model in (plain, drafting))
    assert reply.text == expected.text and len(json.loads(reply.text)) == 9
    assert reply.usage.drafted and (reply.usage.accepted > 9 or draft != "ngram")
