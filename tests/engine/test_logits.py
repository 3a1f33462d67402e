"""One run over every model."""

import copy

import numpy as np
import pytest

import bitlane as bl
from bitlane.engine.programs import Kind
from bitlane.errors import BitlaneError
from bitlane.graph import Program
from bitlane.harness.check import nmse
from bitlane.harness.explain import explain
from bitlane.models.parameters import Use
from bitlane.ops import Family

FLOAT_MODELS = ["llama", "qwen3", "qwen35", "qwen35moe", "lfm2", "mamba"]
MODELS = [*FLOAT_MODELS, "qwen35-mixed"]
FLOAT_BOUND, INT8_BOUND = 1e-4, 6e-3
ONE_TOKEN = Kind(Family.DECODE, 1)


def affordable(device, micro_batch):
    """How many tokens to read. The simulation is slow, so it stops soon after the first batch."""
    return min(150, micro_batch + 7) if device.name == "gpu-sim" else 150


def bound(name):
    return FLOAT_BOUND if name in FLOAT_MODELS else INT8_BOUND


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "plain"])
@pytest.mark.parametrize("name", MODELS)
def test_the_definitions_give_the_expected_logits(load, expected, name, fuse):
    tokens, logits = expected(name)
    assert nmse(load(name, "reference", fuse=fuse).logits(tokens), logits) < FLOAT_BOUND


@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "plain"])
@pytest.mark.parametrize("micro_batch", [150, 37, 1])
@pytest.mark.parametrize("name", MODELS)
def test_kernels_give_the_expected_logits(load, expected, device, name, micro_batch, fuse):
    tokens, logits = expected(name)
    count = affordable(device, micro_batch)
    model = load(name, device, micro_batch=micro_batch, fuse=fuse, strict=True, context=256)
    assert nmse(model.logits(tokens[:count]), logits[:count]) < bound(name)


@pytest.mark.parametrize("name", MODELS)
def test_a_model_stays_on_the_gpu(load, gpu, name):
    for graph in explain(load(name, gpu, strict=True, micro_batch=150, context=256)._runner).values():
        assert (graph["off_device"], graph["splits"]) == (0, 1)


@pytest.mark.parametrize("layers", range(6))
@pytest.mark.parametrize("name", ["qwen3", "qwen35moe"])
def test_any_count_of_layers_may_be_on_the_gpu(load, expected, gpu, name, layers):
    tokens, logits = (whole[: affordable(gpu, 4)] for whole in expected(name))
    model = load(name, gpu, gpu_layers=layers, strict=True, micro_batch=4, context=256)
    assert nmse(model.logits(tokens), logits) < FLOAT_BOUND
    assert explain(model._runner)["prefill"]["splits"] == 1 + (0 < layers < 4)


def test_experts_may_stay_on_the_cpu(load, expected, gpu):
    tokens, logits = (whole[: affordable(gpu, 4)] for whole in expected("qwen35moe"))
    model = load("qwen35moe", gpu, n_cpu_moe=3, strict=True, micro_batch=4, context=256)
    assert nmse(model.logits(tokens), logits) < FLOAT_BOUND
    placed = model._runner.programs[ONE_TOKEN].plan.placed
    assert [p.device is gpu for p in placed if p.node.NAME == "mul_mat_indexed"] == [False] * 6 + [True] * 2


def test_fusion_leaves_few_nodes(load):
    def layer(name, count):
        return [placed.node.NAME for placed in load(name)._runner.programs[ONE_TOKEN].plan.placed[1 : 1 + count]]

    feed_forward = ["mul_mat", "mul_mat"]
    assert layer("qwen3", 6) == ["mul_mat", "prepare_attention", "attention", "mul_mat", *feed_forward]
    assert layer("qwen35", 6) == ["mul_mat", "conv_update", "delta_rule", "mul_mat", *feed_forward]
    assert layer("lfm2", 5) == ["mul_mat", "conv_update", "mul_mat", *feed_forward]


@pytest.mark.parametrize("where", ["cpu", "gpu-sim"])
@pytest.mark.parametrize(
    ("name", "count"),
    [
        ("llama", 25),
        ("qwen3", 25),
        ("qwen35", 25),
        ("qwen35-mixed", 25),
        ("qwen35moe", 41),
        ("lfm2", 22),
        ("mamba", 25),
    ],
)
def test_no_fusion_is_lost(load, name, count, where):
    programs = load(name, where, context=256)._runner.programs
    assert {len(programs.nodes(kind)) for kind in programs.kinds() if kind.family and kind != ONE_TOKEN} == {count}
    chains = 3 * ((name, where) == ("qwen35-mixed", "gpu-sim"))  # where packed weights feed a convolution
    assert len(programs.nodes(ONE_TOKEN)) == count - chains
    assert [node.NAME for node in programs.nodes(Kind(None, 1))] == ["get_rows", "mul_mat", "sample"]


def test_a_copy_path_changes_no_bit(load, expected):
    tokens, _ = expected("qwen35")
    model = load("qwen35", fuse=False)
    plans = (model._runner.programs[kind].plan for kind in (ONE_TOKEN, Kind(Family.PREFILL, 160)))
    paths = {p.kernel.name for plan in plans for p in plan.placed if p.node.NAME == "concat"}
    assert len(paths) > 1
    np.testing.assert_array_equal(load("qwen35", fuse=False, disabled=paths).logits(tokens), model.logits(tokens))


def test_a_fallback_warns_once_and_strict_mode_refuses_it(load, expected, caplog, monkeypatch):
    tokens, logits = expected("mamba")
    assert nmse(load("mamba", disabled=["selective_scan"]).logits(tokens), logits) < FLOAT_BOUND
    assert ["selective_scan from cpu to reference x 4" in message for message in caplog.messages] == [True]
    monkeypatch.setenv("BITLANE_STRICT", "1")
    with pytest.raises(BitlaneError, match=r"cpu refuses node \d+, selective_scan.*disabled"):
        load("mamba", disabled=["selective_scan"])


@pytest.mark.parametrize(
    ("where", "name", "disabled"),
    [("cpu", "mamba", ["selective_scan"]), ("gpu-sim", "qwen3", ["attention_prompt", "attention_decode"])],
)
def test_a_fallback_does_not_copy_its_cache_or_state(load, expected, where, name, disabled, caplog):
    tokens, logits = (whole[:9] for whole in expected(name))
    model = load(name, where, disabled=disabled, context=64)
    assert nmse(model.logits(tokens), logits) < FLOAT_BOUND and "fall back" in caplog.text
    pools = {need.operand.buffer for need in model._runner.needs if need.use in (Use.CACHE, Use.STATE)}
    items = model._runner.programs[ONE_TOKEN].plan.items
    assert pools.isdisjoint(getattr(item, "source", None) for item in items)


def test_load_leaves_no_program_to_build(data, monkeypatch):
    model = bl.load(data / "qwen35.gguf", device="cpu", context=600)
    monkeypatch.setattr(Program, "__init__", None)
    for length in range(1, 600, 7):
        model.generate([5] * length, max_tokens=2).wait()
    assert len(model.generate_many([[5] * 9] * 20, max_tokens=9)) == 20


def test_new_prompt_lengths_compile_nothing(load, gpu, tmp_path, monkeypatch):
    monkeypatch.setenv("BITLANE_CACHE", str(tmp_path))
    monkeypatch.setattr(gpu, "loaded", copy.copy(gpu.loaded))
    gpu.loaded.clear()
    model = load("qwen3", gpu, context=256)
    compiled = sorted(tmp_path.glob("kernels/*"))
    assert compiled
    if gpu.name == "gpu-sim":  # linking is what compiles, and running them all would take minutes
        monkeypatch.setattr(Program, "run", lambda *_: None)
    for length in range(1, 201):
        model.logits(range(length))
    assert sorted(tmp_path.glob("kernels/*")) == compiled


@pytest.mark.parametrize(
    ("tokens", "message"),
    [([320], "out of range"), ([-1], "out of range"), ([0] * 65, "65 tokens, the context 64"), ([0.5], "whole"),
     ([[1, 2]], "flat"), ("text", "token ids"), (None, "token ids"), (range(10**15), "the context 64")],
)  # fmt: skip
def test_bad_tokens_are_refused(load, tokens, message):
    with pytest.raises(BitlaneError, match=message):
        load("llama", context=64).logits(tokens)
