"""The later architectures. tests/engine takes the first six through every way of running a model."""

import gguf
import numpy as np
import pytest

import bitlane as bl
from bitlane import models
from bitlane.engine import Model, Settings, open_runner
from bitlane.engine.engine import Engine
from bitlane.engine.request import Request
from bitlane.harness.check import nmse
from bitlane.harness.explain import explain
from bitlane.models.parameters import Parameters
from bitlane.ops import Family

BOUND = 1e-4
PLACES = [(150, 150), (1, 150), (70, 131)]  # a whole prompt, token by token, and some of each
# With the nodes of each one's fused layers.
NODES = {
    "qwen2": 25, "qwen3moe": 37, "mistral3": 25, "lfm2moe": 31, "gemma3": 58, "gemma4": 72, "gemma4moe": 62,
    "gpt-oss": 49, "nemotron_h_moe": 38, "zamba": 65, "blackmamba": 34,
}  # fmt: skip
PROMPT_NODES = NODES | {"gemma4": 50}  # whose last two layers see only the rows that are picked

every_model = pytest.mark.parametrize("name", NODES)


@pytest.fixture
def expected(data, name):
    with np.load(data / f"{name}.npz") as stored:
        return stored["tokens"].tolist(), stored["logits"]


def runner_of(path, device="cpu", **settings):
    return open_runner(path, Settings(**{"device": str(device), "strict": True, "context": 192, **settings}))


def read_together(runner, tokens, places):
    """Requests of (prompt length, whole length), which read given tokens. Returns each one's logits."""
    engine, seen = Engine(runner), [[] for _ in places]
    for rows, (prompt, length) in zip(seen, places, strict=True):
        keep = lambda _, logits, rows=rows: rows.extend(logits)  # noqa: E731
        engine.add(Request(tokens=tokens[:length], limit=length, prompt_length=prompt, on_logits=keep, resumes=False))
    while engine.step():
        pass
    return [np.array(rows) for rows in seen]


@every_model
@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "plain"])
def test_the_definitions_give_the_expected_logits(data, expected, name, fuse):
    tokens, logits = expected
    assert nmse(Model(runner_of(data / f"{name}.gguf", "reference", fuse=fuse)).logits(tokens), logits) < BOUND


def assert_right_together(runner, expected, places):
    tokens, logits = expected
    for got, (_, length) in zip(read_together(runner, tokens, places), places, strict=True):
        assert nmse(got, logits[:length]) < BOUND


@every_model
def test_kernels_give_them_to_prompts_and_replies_that_share_steps(data, expected, name, device):
    places = [(66, 67), (1, 2)] if device.name == "gpu-sim" else PLACES  # the simulation is slow
    assert_right_together(runner_of(data / f"{name}.gguf", device, micro_batch=150, parallel=3), expected, places)


@every_model
@pytest.mark.parametrize("fuse", [True, False], ids=["fused", "plain"])
@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kernels_give_them_in_uneven_chunks(data, expected, name, where, fuse):
    runner = runner_of(data / f"{name}.gguf", where, fuse=fuse, micro_batch=37, parallel=3)
    assert_right_together(runner, expected, PLACES)


@pytest.mark.parametrize("name", ["gemma4moe", "gpt-oss"])
def test_the_gpu_kernels_of_the_plain_ops_give_them(data, expected, name):
    runner = runner_of(data / f"{name}.gguf", "gpu-sim", fuse=False, micro_batch=150, parallel=3)
    assert_right_together(runner, expected, [(3, 4)])


@every_model
def test_no_fusion_is_lost_and_nothing_leaves_the_gpu(data, name, gpu):
    runner = runner_of(data / f"{name}.gguf", gpu, micro_batch=150, parallel=3)
    for programs in (runner.programs, runner_of(data / f"{name}.gguf", parallel=3).programs):
        counts = {(kind.family, len(programs.nodes(kind))) for kind in programs.kinds() if kind.family}
        assert counts == {(Family.DECODE, NODES[name]), (Family.PREFILL, PROMPT_NODES[name])}
    for graph in explain(runner).values():
        assert (graph["off_device"], graph["splits"], graph["densify_copies"]) == (0, 1, 0)


@pytest.mark.parametrize("name", [*NODES, "llama", "qwen3", "qwen35", "qwen35moe", "lfm2", "mamba"])
@pytest.mark.parametrize("where", ["gpu-sim:0,gpu-sim:1", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_kernels_give_them_on_several_devices(data, expected, name, where):
    """Each GPU has a layer or two, and streams the CPU's weights for a prompt."""
    split = {"gpu_layers": 2, "n_cpu_moe": 99, "tensor_split": [1] * len(where.split(","))}
    runner = runner_of(data / f"{name}.gguf", where, micro_batch=150, parallel=3, **split)
    assert_right_together(runner, expected, PLACES if where == "cuda" else [(3, 4)])


@pytest.mark.parametrize("name", ["qwen35moe"])
def test_a_short_prompt_takes_only_its_experts_from_the_host(draft, expected, name, gpu, monkeypatch):
    model = draft(name)
    model.tensors |= {n: gguf.quantize(model.tensors[n], gguf.GGMLQuantizationType.Q8_0) for n in model.named("_exps")}
    monkeypatch.setattr(gpu.bus, "copy", None)
    path = model.save()
    split, whole = (Model(runner_of(path, gpu, micro_batch=3, parallel=1, n_cpu_moe=n)) for n in (4, 0))
    np.testing.assert_array_equal(split.logits(expected[0][:6]), whole.logits(expected[0][:6]))


@pytest.mark.parametrize(("name", "layers"), [("gemma4", 1), ("gemma4", 3), ("zamba", 2)])
def test_what_layers_share_may_lie_on_another_device(data, expected, name, layers, gpu):
    tokens, logits = (whole[:7] for whole in expected)
    assert (
        nmse(Model(runner_of(data / f"{name}.gguf", gpu, gpu_layers=layers, micro_batch=4)).logits(tokens), logits)
        < BOUND
    )


@every_model
def test_a_row_has_the_same_bits_in_any_company(data, expected, name):
    tokens, path = expected[0], data / f"{name}.gguf"
    (alone,) = read_together(runner_of(path, threads=1), tokens, [(140, 150)])
    crowd = read_together(runner_of(path, threads=2, micro_batch=64), tokens, [(9, 40), (140, 150), (100, 120)])
    np.testing.assert_array_equal(crowd[1], alone)


@pytest.mark.parametrize(("name", "count"), [("zamba", 24), ("blackmamba", 3), ("qwen2", 0)])
def test_explain_counts_the_strided_projections(data, name, count):
    for graph in explain(runner_of(data / f"{name}.gguf")).values():
        assert (graph["strided_products"], graph["densify_copies"]) == (count, 0)


def logits_of(path, tokens):
    return Model(runner_of(path)).logits(tokens)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("gpt-oss", {"rope.scaling.yarn_truncate": None}),
        ("gpt-oss", {"attention.sliding_window_pattern": [True, False] * 2}),
        ("gemma3", {"rope.freq_base_swa": None, "attention.sliding_window_pattern": 6}),
        ("qwen3moe", {"expert_feed_forward_length": None}),
    ],
    ids=str,
)
def test_keys_that_other_files_lack_or_spell_out(draft, expected, name, settings):
    tokens, logits = expected
    assert nmse(logits_of(draft(name).set(settings).save(), tokens), logits) < BOUND


def test_gemma_3_27b_scales_its_scores_by_its_width(draft):
    model = draft("gemma3").set({"block_count": 62})
    model.tensors |= {
        key.replace("blk.0", f"blk.{layer}"): model.tensors[key]
        for key in model.named(r"blk\.0")
        for layer in range(62)
    }
    layers = models.build(Parameters(bl.read_gguf(model.save()))).layers
    assert layers[0].mixer.settings.scale == pytest.approx((64 / 2) ** -0.5)


@pytest.mark.parametrize("name", ["gemma4"])
def test_layers_that_share_a_cache_ignore_their_own_keys(draft, expected, name):
    (tokens, logits), model = expected, draft(name)
    model.tensors |= {key.replace("blk.2", "blk.4"): -model.tensors[key] for key in model.named(r"blk\.2\.attn_[kv]")}
    assert nmse(logits_of(model.save(), tokens), logits) < BOUND
