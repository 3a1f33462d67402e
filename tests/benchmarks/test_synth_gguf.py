import importlib
import sys
from collections import Counter
from dataclasses import replace
from pathlib import Path

import pytest

from bitlane.engine import Model, Settings, open_runner
from bitlane.files.gguf_file import read_gguf
from bitlane.harness.check import nmse
from bitlane.quants import FORMATS
from bitlane.text.chat import ChatTemplate
from bitlane.text.tokenizer import Tokenizer

sys.path.insert(0, str(Path(__file__).parents[2] / "benchmarks"))
synth = importlib.import_module("synth_gguf")


@pytest.fixture(autouse=True)
def small(monkeypatch):
    monkeypatch.setattr(synth, "POOL_BLOCKS", 1031)
    for name, preset in list(synth.PRESETS.items()):
        shrunk = replace(preset, embd=512, vocab=400, ff=256, heads=2, kv_heads=1)
        shrunk = replace(
            shrunk, experts=min(preset.experts, 8), expert_ff=96, global_kv_heads=min(preset.global_kv_heads, 1)
        )
        monkeypatch.setitem(synth.PRESETS, f"small-{name}", shrunk)


@pytest.mark.parametrize("type", [type for type in synth.TYPES if type != "MIXED"])
def test_weights_keep_the_size_of_activations(type):
    weights = FORMATS[type].decode(synth.block_pool(type, 1024, 0)) * 1024**0.5
    assert weights.mean() == pytest.approx(0, abs=0.05)
    assert weights.std() == pytest.approx(1, abs=0.05)


def test_the_mix_has_the_published_proportions():
    types = Counter(kind for _, kind in synth.stored_types(synth.PRESETS["qwen35-27b"], "MIXED"))
    assert types["Q8_0"] == 96
    assert {name: types[name] for name in synth.MIX} == pytest.approx(dict(synth.MIX), abs=3)


@pytest.mark.parametrize("preset", ["qwen35-27b", "qwen35moe-35b-a3b", "lfm2-2.6b", "mamba-2.8b"])
def test_a_file_can_be_read_and_chatted_with(tmp_path, preset):
    synth.write(f"small-{preset}", "MIXED", tmp_path / "model.gguf", layers=4)
    file = read_gguf(tmp_path / "model.gguf")
    assert file.metadata[f"{synth.PRESETS[preset].arch}.block_count"] == 4
    for name, stored in file.stored.items():
        if name.endswith("norm.weight"):  # these lie between the matrices, so each offset is right
            assert abs(stored.blocks.view("f4") - 1).max() <= 0.2001
    tokenizer = Tokenizer.from_metadata(file.metadata)
    ids = ChatTemplate.from_metadata(file.metadata, tokenizer).encode([{"role": "user", "content": "Hi é"}])
    assert b"".join(map(tokenizer.token_bytes, ids)).decode() == "user\nHi é\nassistant\n"
    assert len(tokenizer) == file.stored["token_embd.weight"].shape[0]
    assert len(tokenizer.end_ids.intersection(ids)) == 1


@pytest.mark.parametrize("preset", [name for name in synth.PRESETS if not name.startswith(("qwen35", "lfm2", "mamba"))])
def test_a_file_runs_as_the_definitions_do(tmp_path, preset):
    synth.write(f"small-{preset}", "MXFP4" if "oss" in preset else "Q8_0", tmp_path / "model.gguf", layers=6)
    ours, expected = (
        Model(open_runner(tmp_path / "model.gguf", Settings(device=device, strict=True, context=4))).logits([1, 2, 3])
        for device in ("cpu", "reference")
    )
    assert nmse(ours, expected) < 6e-3


@pytest.mark.parametrize(
    ("target", "drafter"),
    [("qwen35moe-35b-a3b-mtp", None), ("qwen35-4b", "qwen35-4b-dflash"), ("lfm2.5-2.6b", "lfm2.5-2.6b-dspark")],
)
def test_a_drafter_fits_its_model(tmp_path, target, drafter):
    for preset in filter(None, (target, drafter)):
        synth.write(f"small-{preset}", "Q8_0", tmp_path / preset, layers=None if drafter else 4)
    settings = Settings(device="cpu", context=16, draft=tmp_path / drafter if drafter else "auto", draft_max=3)
    assert Model(open_runner(tmp_path / target, settings)).generate([1], max_tokens=5).usage.drafted >= 3


def test_the_seed_decides_the_weights(tmp_path):
    contents = []
    for seed in (1, 1, 2):
        synth.write("small-mamba-2.8b", "Q4_K", tmp_path / "model.gguf", layers=1, seed=seed)
        contents.append((tmp_path / "model.gguf").read_bytes())
    assert contents[0] == contents[1] != contents[2]
