"""An adapter gives the logits of the model with its product merged in."""

import gguf
import numpy as np
import pytest

import bitlane as bl
from bitlane.engine import Settings, open_runner
from bitlane.harness.explain import explain

TOKENS = list(range(3, 23))
MATRICES = (
    r"(token_embd|output|attn_(q|k|v|qkv\w*|gate)|ffn_\w+(?<!norm)|ssm_(in|x|dt|out|beta\w*|alpha)|_proj)\.weight"
)


def write_adapter(path, architecture, tensors, **keys):
    writer = gguf.GGUFWriter(path, architecture)
    for key, value in ({"general.type": "adapter", "adapter.type": "lora"} | keys).items():
        writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for name, values in tensors.items():
        writer.add_tensor(name, np.ascontiguousarray(values))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path


def adapt(model, path, rank, alpha, scale=1.0, pattern=MATRICES):
    """Writes an adapter for these matrices, and merges it into the draft."""
    rng, tensors = np.random.default_rng(rank), {}
    for name in model.named(pattern):
        weight = model.tensors[name].astype(np.float32)
        if weight.ndim == 1 or "inp" in name:
            continue
        *experts, rows, k = weight.shape
        a = rng.standard_normal((*experts, rank, k), np.float32) * 1e-5
        b = rng.standard_normal((*experts, rows, rank), np.float32) * weight.std() * 4e3
        model.tensors[name] = weight + scale * (alpha / rank if alpha else 1) * b @ a
        tensors[f"{name}.lora_a"], tensors[f"{name}.lora_b"] = (b, a.T) if "token_embd" in name else (a, b)
    return write_adapter(path, model.architecture, tensors, **{"adapter.lora.alpha": float(alpha)})


def logits(path, device="cpu", **options):
    with bl.load(path, device=device, context=64, parallel=1, threads=1, strict=True, **options) as model:
        return model.logits(TOKENS)


def nmse(got, expected):
    return np.square(got - expected).sum() / np.square(expected).sum()


def untied(model):
    model.tensors.setdefault("output.weight", model.tensors["token_embd.weight"])
    return model


@pytest.mark.parametrize("name", ["llama", "qwen35-merged", "qwen35moe", "lfm2", "mamba", "gemma4moe", "gpt-oss"])
def test_two_scaled_adapters(draft, tmp_path, name):
    model = untied(draft(name))
    adapters = {adapt(model, tmp_path / "a.gguf", 5, 10, 0.5): 0.5, adapt(model, tmp_path / "b.gguf", 16, 0, -1): -1}
    expected = logits(model.save(), "reference")
    assert nmse(logits(model.source, lora=adapters), expected) < 1e-4 < 1e-2 < nmse(logits(model.source), expected)


def test_layers_that_share_a_cache_ignore_an_adapter_of_their_keys(draft, tmp_path):
    model = draft("gemma4")
    model.tensors |= {key.replace("blk.2", "blk.4"): model.tensors[key] for key in model.named(r"blk\.2\.attn_[kv]")}
    adapter = adapt(model, tmp_path / "a.gguf", 4, 8, pattern=r"attn_[qkv]\.weight")
    assert nmse(logits(model.source, lora=adapter), logits(model.save(), "reference")) < 1e-4


def test_packed_weights_on_each_device(draft, tmp_path, device):
    model = draft("llama")
    packed = {
        name: gguf.quantize(model.tensors[name], gguf.GGMLQuantizationType.Q8_0) for name in model.named(MATRICES)
    }
    model.tensors |= packed
    base = model.save().rename(tmp_path / "base.gguf")
    model.tensors |= {name: gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0) for name, blocks in packed.items()}
    adapter = adapt(model, tmp_path / "a.gguf", 16, 32)
    assert nmse(logits(base, device.name, lora=adapter), logits(model.save(), "reference")) < 6e-3


def test_an_adapter_adds_one_node_to_each_product(draft, tmp_path):
    model = draft("llama")
    adapter = adapt(model, tmp_path / "a.gguf", 16, 32, pattern=rf"blk.*{MATRICES}")
    plain, adapted = (
        explain(open_runner(model.source, Settings(device="cpu", context=64, lora=lora)))["decode"]["nodes"]
        for lora in (None, adapter)
    )
    assert adapted - plain == 4 * 4


PAIR = {"blk.0.attn_q.weight.lora_a": np.ones((2, 64), "f4"), "blk.0.attn_q.weight.lora_b": np.ones((64, 2), "f4")}


@pytest.mark.parametrize(
    ("architecture", "tensors", "keys", "cause"),
    [
        ("qwen3", PAIR, {}, "is not an adapter for .*'qwen3', not 'llama'"),
        ("llama", {name: values[:32] for name, values in PAIR.items()}, {}, r"is not an adapter for .*\(32, 2\)"),
        ("llama", {name.replace("0", "9"): values for name, values in PAIR.items()}, {}, "blk.9.attn_q"),
        ("llama", dict(list(PAIR.items())[:1]), {}, "attn_q.weight.lora_a"),
        ("llama", PAIR | {"blk.0.attn_norm.weight": np.ones(64, "f4")}, {}, "attn_norm"),
        ("llama", {name: values * np.nan for name, values in PAIR.items()}, {}, "is not finite"),
        ("llama", PAIR, {"adapter.alora.invocation_tokens": [1]}, "aLoRA"),
        ("llama", PAIR, {"general.type": "model"}, "is not a LoRA adapter"),
    ],
)
def test_refusals_name_the_adapter(data, tmp_path, architecture, tensors, keys, cause):
    with pytest.raises(bl.BitlaneError, match=cause) as refusal:
        logits(data / "llama.gguf", lora=write_adapter(tmp_path / "style.gguf", architecture, tensors, **keys))
    assert "style.gguf" in str(refusal.value)


@pytest.mark.parametrize("lora", [["a.gguf"], {"a.gguf": "1"}, {"a.gguf": np.nan}, {3: 1.0}, "absent.gguf"])
def test_bad_arguments(data, lora):
    with pytest.raises(bl.BitlaneError):
        bl.load(data / "llama.gguf", lora=lora)
