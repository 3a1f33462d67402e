"""Models as other tools write them: the same logits as the clean file, or one line that says why not."""

import random
import struct

import gguf
import numpy as np
import pytest

import bitlane as bl

TOKENS = range(3, 15)
JUNK = np.full((2, 64), np.nan, np.float32)


def logits(path):
    return bl.load(path, device="cpu", context=len(TOKENS)).logits(TOKENS)


def assert_same(path, model):
    np.testing.assert_array_equal(logits(path), logits(model.source))


def refusal(path):
    with pytest.raises(bl.BitlaneError) as caught:
        bl.load(path, device="cpu")
    assert "\n" not in str(caught.value)
    assert path.name in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize("alignment", [1, 8, 8192])
def test_any_alignment_order_and_unused_tensors(draft, alignment):
    model = draft("qwen35")
    tensors = [*model.tensors.items(), ("odd", np.int8([1, 2, 3])), ("v.patch_embd.weight", JUNK)]
    random.Random(alignment).shuffle(tensors)
    model.tensors = dict(tensors)
    assert_same(model.save(alignment=alignment), model)


def test_version_2_read_only_and_behind_a_link(draft, monkeypatch):
    model = draft("llama")
    model.path.write_bytes(b"GGUF" + struct.pack("<I", 2) + model.source.read_bytes()[8:])
    model.path.chmod(0o444)
    model.path.with_name("link").symlink_to(model.path)
    monkeypatch.setenv("HOME", str(model.path.parent))
    assert_same("~/link", model)


@pytest.mark.parametrize(("small_first_shard", "given"), [(False, 2), (True, 1)])
def test_shards(draft, small_first_shard, given):
    model = draft("qwen35moe")
    folder = model.save(split_max_tensors=30, small_first_shard=small_first_shard).parent
    assert_same(next(folder.glob(f"*-0000{given}-of-*.gguf")), model)


@pytest.mark.parametrize("integers", ["UINT16", "INT64", "UINT64"])
def test_integers_of_any_width(draft, integers):
    model = draft("lfm2").set({"rope.freq_base": 1e6})
    assert_same(model.save(gguf.GGUFValueType[integers]), model)


@pytest.mark.parametrize("recurrent_layers", [None, [True] * 3 + [False], [True] * 3 + [False] * 2], ids=str)
@pytest.mark.parametrize("present", [True, False], ids=["present", "declared"])
def test_next_token_prediction_blocks(draft, present, recurrent_layers):
    model = draft("qwen35")
    model.set({"block_count": 5, "nextn_predict_layers": 1, "attention.recurrent_layers": recurrent_layers})
    model.set({"attention.head_count_kv": [0, 0, 0, 1, 1], "feed_forward_length": [96] * 5})
    if present:
        model.tensors |= {name.replace("blk.3.", "blk.4."): values for name, values in model.tensors.items()}
        model.tensors["blk.4.nextn.eh_proj.weight"] = JUNK
    assert_same(model.save(), model)


def test_features_that_are_declared_but_off(draft):
    model = draft("llama")
    model.set({"rope.scaling.type": "none", "rope.scaling.factor": 4.0, "attention.sliding_window": 4096})
    assert_same(model.set({"expert_count": 0, "logit_scale": 1.0, "rope.freq_base": 10_000}).save(), model)


@pytest.mark.parametrize(
    ("name", "settings", "cause"),
    [
        ("qwen3", {"rope.scaling.type": "ntk"}, "rope.scaling.type = 'ntk', which Bitlane does not implement"),
        ("qwen3", {"rope.scaling.type": "yarn", "rope.scaling.yarn_ext_factor": 0.5}, "yarn_ext_factor"),
        ("qwen3", {"rope.scaling.type": "yarn", "rope.freq_base": 1.0}, "too small for YaRN"),
        ("qwen35", {"ssm.v_head_reordered": False}, "v_head_reordered"),
        ("qwen35moe", {"norm_top_k_prob": False}, "norm_top_k_prob"),
        ("llama", {"hidden_activation": "gelu"}, "hidden_activation = 'gelu'"),
        ("llama", {"attention.clamp_kqv": [0.0, 0.0, 8.0, 0.0]}, "clamp_kqv"),
        ("llama", {"block_count": 3}, "the tensor 'blk.3."),
        ("qwen3", {"pooling_type": 3}, "pooling_type = 3"),
        ("lfm2", {"attention.sliding_window": 128}, "sliding-window attention"),
        ("llama", {"expert_count": 8}, "expert_count = 8"),
        ("llama", {"final_logit_softcapping": 30.0}, "softcapping"),
        ("mamba", {"ssm.dt_b_c_rms": True}, "dt_b_c_rms"),
        ("qwen35moe", {"expert_gating_func": 2}, "expert_gating_func"),
        ("gemma3", {"attn_logit_softcapping": 50.0}, "attn_logit_softcapping"),
        ("gemma4", {"attention.sliding_window_pattern": None}, "no gemma4.attention.sliding_window_pattern"),
        ("gemma4", {"attention.shared_kv_layers": 5}, "no earlier layer of its kind"),
        ("nemotron_h_moe", {"moe_latent_size": 32}, "moe_latent_size"),
        ("nemotron_h_moe", {"ssm.group_count": 4}, "do not divide evenly"),
        ("mistral3", {"attention.sliding_window": 128}, "sliding-window attention"),
        ("llama", {"block_count": None}, "no llama.block_count"),
        ("llama", {"block_count": "4"}, "block_count is '4'"),
        ("llama", {"block_count": 2**31 - 1}, "blk.4.attn_norm.weight is missing"),
        ("llama", {"attention.head_count_kv": 3}, "no multiple"),
        ("lfm2", {"attention.head_count_kv": [0, 0]}, "head_count_kv is [0, 0]"),
        ("qwen35", {"nextn_predict_layers": 4}, "nextn_predict_layers is 4"),
        ("qwen35", {"attention.layer_norm_rms_epsilon": float("nan")}, "epsilon is nan"),
    ],
    ids=lambda value: "-".join(value) if isinstance(value, dict) else None,
)
def test_metadata_that_is_refused(draft, name, settings, cause):
    assert cause in refusal(draft(name).set(settings).save())


@pytest.mark.parametrize(
    ("tensor", "values", "cause"),
    [
        ("blk.2.ffn_up.weight", None, "blk.2.ffn_up.weight is missing"),
        ("blk.2.ffn_up.weight", np.zeros((64, 96), np.float16), "ffn_up.weight has shape (64, 96), not (96, 64)"),
        ("blk.2.ffn_up.weight", np.zeros((96, 64), np.int8), "the type I8 for blk.2.ffn_up.weight"),
        ("output_norm.weight", np.zeros(63, np.float32), "output_norm.weight has shape (63,)"),
        ("token_embd.weight", JUNK, "2 rows for 320 tokens"),
        ("rope_factors_long.weight", JUNK, "LongRoPE"),
        ("blk.0.attn_qkv.weight", JUNK, "attn_qkv.weight has shape (2, 64)"),
        ("blk.0.attn_qkv.weight", np.zeros((128, 64), np.float16), "the tensor 'blk.0.attn_qkv.weight'"),
        ("blk.1.attn_sub_norm.weight", JUNK, "the tensor 'blk.1.attn_sub_norm.weight'"),
        ("blk.1.attn_q_norm.weight", JUNK, "the tensor 'blk.1.attn_q_norm.weight'"),
        ("blk.1.attn_sinks", JUNK, "the tensor 'blk.1.attn_sinks'"),
        ("output_norm.bias", JUNK, "the tensor 'output_norm.bias'"),
        ("position_embd.weight", JUNK, "the tensor 'position_embd.weight'"),
    ],
)
def test_tensors_that_are_refused(draft, tensor, values, cause):
    model = draft("llama")
    model.tensors = {name: kept for name, kept in (model.tensors | {tensor: values}).items() if kept is not None}
    assert cause in refusal(model.save())


def test_rotated_weights_are_refused(draft):
    model = draft("qwen35")
    model.metadata["prism.hadamard.version"] = 1
    assert "prism.hadamard.version" in refusal(model.save())


def test_another_architecture_is_named(draft):
    model = draft("llama")
    model.architecture = "falcon"
    assert "'falcon'" in refusal(model.save())


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", ["llama", "qwen35moe", "lfm2", "mamba"])
def test_metadata_of_any_type_runs_or_is_refused(draft, name):
    rng, refused = random.Random(0), 0
    keys = [key for key in draft(name).metadata if not key.startswith("general.")]
    for key in keys:
        model = draft(name)
        model.metadata[key] = rng.choice(
            [None, 0, 1, 3, -1, 2**31 - 1, 0.5, 1e-40, True, "4", [1], [2, 1, 1, 2], ["a"]]
        )
        try:
            "".join(bl.load(model.save(), device="cpu", context=8).generate("Hi", max_tokens=2))
        except bl.BitlaneError as error:
            assert "\n" not in str(error)
            refused += 1
    assert len(keys) // 3 < refused < len(keys)


@pytest.mark.parametrize("call", ["logits", "generate"])
def test_a_prompt_that_gives_nan_leaves_none_behind(draft, call):
    model, spoilt = draft("llama"), 100
    model.tensors["output.weight"] = model.tensors.get("output.weight", model.tensors["token_embd.weight"])
    model.tensors["token_embd.weight"] = model.tensors["token_embd.weight"].copy()
    model.tensors["token_embd.weight"][spoilt] = np.nan
    loaded, prompt = bl.load(model.save(), device="cpu", context=32), [*TOKENS, spoilt, 1]
    with pytest.raises(bl.BitlaneError, match="NaN"):
        list(getattr(loaded, call)(prompt))
    np.testing.assert_array_equal(loaded.logits(TOKENS), logits(model.source))
