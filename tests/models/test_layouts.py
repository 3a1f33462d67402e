"""The same weights under other names, stacked, or with their scales split off."""

import gguf
import numpy as np
import pytest

import bitlane as bl
from bitlane.harness.check import nmse

TOKENS = range(3, 15)
QKV = ("attn_qkv", "attn_q", "attn_k", "attn_v")


def logits(path, device="cpu"):
    return bl.load(path, device=str(device), context=len(TOKENS), strict=True).logits(TOKENS)


def stack(model, whole, *parts, suffix="weight", axis=0):
    for first in model.named(rf"\.{parts[0]}\.{suffix}"):
        rows = [model.tensors.pop(first.replace(parts[0], part)) for part in parts]
        model.tensors[first.replace(parts[0], whole)] = np.concatenate(rows, axis)


def split_off_scales(model, pattern):
    rng = np.random.default_rng(0)
    for name in model.named(rf"({pattern})\.weight"):
        weight = model.tensors[name]
        scale = rng.choice(np.float32([0.125, 0.25, 0.5]), weight.shape[:-2] or 1)
        model.tensors[name] = (weight / scale.reshape(*weight.shape[:-2], 1, 1)).astype(weight.dtype)
        model.tensors[name.replace(".weight", ".scale")] = scale
        model.tensors[name.replace(".weight", ".input_scale")] = scale / 7


def test_the_converters_stacked_delta_net(data):
    with np.load(data / "qwen35-merged.npz") as expected:
        got = bl.load(data / "qwen35-merged.gguf", device="cpu", context=300).logits(expected["tokens"])
        assert nmse(got, expected["logits"]) < 1e-4


@pytest.mark.parametrize("packed", [False, True], ids=["F16", "Q8_0"])
@pytest.mark.parametrize(
    ("name", "stacks"),
    [
        ("llama", [QKV, ("ffn_gate_up", "ffn_gate", "ffn_up")]),
        ("qwen3", [QKV]),
        ("lfm2", [QKV]),
        ("qwen35", [("attn_qkv_gate", "attn_qkv", "attn_gate"), QKV]),
        ("qwen35moe", [("ssm_beta_alpha", "ssm_beta", "ssm_alpha"), QKV]),
    ],
)
def test_stacked_projections(draft, name, stacks, packed):
    model = draft(name)
    for tensor in model.named(r"(attn_(q|k|v|qkv|gate)|ffn_(gate|up)|ssm_(alpha|beta))\.weight") if packed else ():
        model.tensors[tensor] = gguf.quantize(model.tensors[tensor], gguf.GGMLQuantizationType.Q8_0)
    expected = logits(model.save())
    for names in stacks:
        stack(model, *names)
    np.testing.assert_array_equal(logits(model.save()), expected)


@pytest.mark.parametrize("stacked_biases", [False, True])
def test_stacked_projections_with_biases_and_a_scale(draft, stacked_biases):
    model, rng = draft("llama"), np.random.default_rng(0)
    for name in model.named(r"attn_[qkv]\.weight"):
        model.tensors[name.replace("weight", "bias")] = rng.standard_normal(len(model.tensors[name]), np.float32)
    expected = logits(model.save())
    stack(model, *QKV)
    if stacked_biases:
        stack(model, *QKV, suffix="bias")
    split_off_scales(model, "attn_qkv")
    assert nmse(logits(model.save()), expected) < 1e-6


@pytest.mark.parametrize("scaled", ["(gate|up|down)_(exps|shexp)", "ffn_gate_exps", "gate_up_exps"])
def test_scales_of_experts(draft, device, scaled):
    model = draft("qwen35moe")
    if scaled == "gate_up_exps":
        stack(model, "ffn_gate_up_exps", "ffn_gate_exps", "ffn_up_exps", axis=1)
    split_off_scales(model, scaled)
    assert model.named(r"exps\.scale")
    assert nmse(logits(model.save(), device), logits(model.source)) < 1e-4


@pytest.mark.parametrize("name", ["llama", "qwen35"], ids=["untied", "tied"])
def test_a_scale_of_the_embedding(draft, name):
    model = draft(name)
    split_off_scales(model, "token_embd")
    assert nmse(logits(model.save()), logits(model.source)) < 1e-6


def test_a_bias_of_a_tied_head(draft):
    model = draft("qwen35")
    model.tensors["output.bias"] = bias = np.arange(320, dtype=np.float32)
    np.testing.assert_allclose(logits(model.save()), logits(model.source) + bias, atol=1e-4)


@pytest.mark.parametrize("name", ["qwen35", "qwen35moe"])
def test_ollamas_qwen35(draft, name):
    model = draft(name).set({"attention.recurrent_layers": None, "full_attention_interval": 2})
    model.set({"attention.head_count_kv": [0, 0, 0, 1], "ssm.v_head_reordered": True, "feed_forward_length": 0})
    model.tensors = {name.replace("ssm_dt.bias", "ssm_dt"): values for name, values in model.tensors.items()}
    model.tensors |= dict.fromkeys(("v.blk.0.attn_q.weight", "mm.0.weight", "mtp.fc.weight"), np.ones(2, np.float32))
    np.testing.assert_array_equal(logits(model.save()), logits(model.source))


def test_ollamas_lfm2(draft):
    model = draft("lfm2").set({"feed_forward_length": 144})
    model.tensors["output_norm.weight"] = model.tensors.pop("token_embd_norm.weight")
    np.testing.assert_array_equal(logits(model.save()), logits(model.source))
