"""What real drafters have, and the reference ones lack."""

import json

import numpy as np
import pytest

import bitlane as bl
from bitlane.engine.request import Request

PROMPT = [1, 49, 80, 71, 267, 78, 70]


def usage(target, drafter, prompt=PROMPT, length=4):
    """Of a reply that is the same as without drafts."""
    plain, drafting = (bl.load(target, device="cpu", context=128, draft=d, draft_max=length) for d in (None, drafter))
    expected, reply = (model.generate(prompt, temperature=0, max_tokens=40) for model in (plain, drafting))
    assert reply.token_ids == expected.token_ids
    return reply.usage


@pytest.fixture
def known(data, monkeypatch):
    """The drafts of DFlash, or of a variant, on a prompt that it has learnt."""
    prompt = json.loads((data / "drafters/drafts.json").read_text())["qwen35-dflash"]["prompts"][0]["prompt"]
    seen, verify = [], Request.verify
    monkeypatch.setattr(Request, "verify", lambda self, draft, drawn: seen.append(draft) or verify(self, draft, drawn))

    def drafts(drafter=data / "drafters/qwen35-dflash.gguf"):
        seen.clear()
        usage(data / "qwen35.gguf", drafter, prompt, 7)
        return list(seen)

    return drafts


def test_a_head_of_its_own_may_list_the_tokens_in_any_order(draft, known):
    drafter, target = draft("drafters/qwen35-dflash"), draft("qwen35").tensors
    order = np.random.default_rng(0).permutation(320)
    head = target.get("output.weight", target["token_embd.weight"])
    drafter.tensors |= {"d2t": order, "output.weight": head[order], "token_embd.weight": target["token_embd.weight"]}
    assert known(drafter.save()) == known()


def test_a_window_and_causal_blocks_change_the_drafts(draft, known):
    def variant(settings):
        return known(draft("drafters/qwen35-dflash").set(settings).save())

    window = {"attention.sliding_window": 4}
    assert variant(window | {"attention.sliding_window_pattern": [False, False]}) == known()
    assert variant(window | {"attention.sliding_window_pattern": [True, False]}) != known()
    assert variant({"attention.causal": True}) != known()


def test_a_drafter_that_gives_nan_changes_no_token(draft, known):
    drafter = draft("drafters/qwen35-dflash")
    drafter.tensors["fc.weight"] = np.full_like(drafter.tensors["fc.weight"], np.nan)
    assert known(drafter.save())[0] == [-1] * 7


def with_block(draft):
    """The mixture of experts, with its last layer again as an MTP block."""
    model, block = draft("qwen35moe"), draft("drafters/mtp-qwen35")
    model.tensors |= {name.replace("blk.3", "blk.4"): model.tensors[name] for name in model.named(r"blk\.3")}
    model.tensors |= {name: block.tensors[name] for name in block.named("nextn")}
    return model.set({"block_count": 5, "nextn_predict_layers": 1, "attention.recurrent_layers": None})


def test_an_mtp_block_may_have_experts(draft):
    assert usage(with_block(draft).save(), "auto").drafted > 100


def test_a_damaged_block_is_refused_only_if_it_was_asked_for(draft, caplog):
    model = with_block(draft)
    del model.tensors["blk.4.nextn.hnorm.weight"]
    path = model.save()
    assert usage(path, "auto").drafted == 0 and "MTP block is not used" in caplog.text
    with pytest.raises(bl.BitlaneError, match=r"nextn\.hnorm"):
        bl.load(path, device="cpu", draft="mtp")


@pytest.mark.parametrize(
    ("settings", "tensor", "cause"),
    [
        ({}, "selector_hidden.weight", "DFlash2"),
        ({}, "blk.0.attn_sinks.weight", "attn_sinks"),
        ({"logit_scale": 2.0}, None, "logit_scale"),
        ({"target_layers": [1, 2, 9]}, None, r"does not fit .* layers \[1, 2, 9\]"),
        ({"embedding_length": 128}, None, "does not fit .* 128 wide"),
    ],
)
def test_another_design_is_refused_by_name(draft, data, settings, tensor, cause):
    drafter = draft("drafters/qwen35-dflash").set(settings)
    drafter.tensors |= {tensor: np.ones(4, np.float32)} if tensor else {}
    with pytest.raises(bl.BitlaneError, match=cause):
        bl.load(data / "qwen35.gguf", device="cpu", draft=drafter.save())
