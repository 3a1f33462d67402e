"""Models as other tools write them: the same logits as the clean file, or one line that says why not."""

import random
import struct

import gguf
import numpy as np
import pytest

import bitlane as bl

TOKENS = range(3, 15)
JUNK = np.full((2, 64), np.nan, np.float32)


class Draft:
    """A reference model, which a test changes and then saves."""

    def __init__(self, source, path):
        file = bl.read_gguf(source)
        self.source, self.path, self.metadata = source, path, dict(file.metadata)
        self.architecture = self.metadata.pop("general.architecture")
        self.tensors = {
            name: stored.blocks.view({"F32": np.float32, "F16": np.float16}[stored.type])
            for name, stored in file.stored.items()
        }

    def set(self, settings):
        """None removes a key."""
        self.metadata |= {f"{self.architecture}.{key}": value for key, value in settings.items()}
        return self

    def save(self, integers=gguf.GGUFValueType.INT32, alignment=32, **options):
        writer = gguf.GGUFWriter(self.path, self.architecture, **options)
        writer.add_custom_alignment(alignment)
        for key, value in self.metadata.items():
            if isinstance(value, list):
                writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, integers if type(value[0]) is int else None)
            elif value is not None:
                writer.add_key_value(key, value, integers if type(value) is int else gguf.GGUFValueType.get_type(value))
        for name, values in self.tensors.items():
            writer.add_tensor(name, values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return self.path


@pytest.fixture
def draft(data, tmp_path):
    return lambda name: Draft(data / f"{name}.gguf", tmp_path / "mon modèle.gguf")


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
        ("qwen3", {"rope.scaling.type": "yarn"}, "rope.scaling.type = 'yarn', which Bitlane does not implement"),
        ("qwen3", {"pooling_type": 3}, "pooling_type = 3"),
        ("lfm2", {"attention.sliding_window": 128}, "sliding-window attention"),
        ("llama", {"expert_count": 8}, "expert_count = 8"),
        ("llama", {"final_logit_softcapping": 30.0}, "softcapping"),
        ("mamba", {"ssm.dt_b_c_rms": True}, "dt_b_c_rms"),
        ("qwen35moe", {"expert_gating_func": 2}, "expert_gating_func"),
        ("llama", {"block_count": None}, "no llama.block_count"),
        ("llama", {"block_count": "4"}, "block_count is '4'"),
        ("llama", {"block_count": 2**31 - 1}, "blk.4.attn_k.weight is missing"),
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
        ("blk.0.attn_qkv.weight", JUNK, "fused blk.0.attn_qkv.weight"),
    ],
)
def test_tensors_that_are_refused(draft, tensor, values, cause):
    model = draft("llama")
    model.tensors = {name: kept for name, kept in (model.tensors | {tensor: values}).items() if kept is not None}
    assert cause in refusal(model.save())


def test_another_architecture_is_named(draft):
    model = draft("llama")
    model.architecture = "gemma3"
    assert "'gemma3'" in refusal(model.save())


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
    if call == "logits":
        assert np.isnan(loaded.logits(prompt)[-1]).all()
    else:
        with pytest.raises(bl.BitlaneError, match="NaN"):
            list(loaded.generate(prompt))
    np.testing.assert_array_equal(loaded.logits(TOKENS), logits(model.source))
