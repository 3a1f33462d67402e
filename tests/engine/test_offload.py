"""Models whose weights are partly on the CPU, or on several GPUs. tests/models has the logits of every architecture."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from bitlane.engine.programs import Kind
from bitlane.graph.place import Placed
from bitlane.graph.streaming import ring_places
from bitlane.harness.check import nmse
from bitlane.harness.explain import explain, summary_lines
from bitlane.ops import Family

SMALL = {"strict": True, "micro_batch": 37, "context": 256}


@pytest.mark.parametrize(
    ("name", "settings"), [("qwen35-mixed", {"gpu_layers": 1}), ("qwen35moe", {"n_cpu_moe": 4})], ids=str
)
def test_a_streamed_prompt_has_the_bits_that_the_gpu_alone_gives(load, expected, gpu, name, settings):
    tokens = expected(name)[0][:9]
    model = load(name, gpu, **SMALL, **settings)
    np.testing.assert_array_equal(model.logits(tokens), load(name, gpu, **SMALL).logits(tokens))
    report = explain(model._runner)
    assert report["prefill"]["streamed_bytes"] > 0 == report["decode"]["streamed_bytes"]
    assert report["prefill"]["fallbacks"] == 0 and report["prefill"]["off_device"] <= 1  # the embedding
    assert any("streamed to the GPU" in line for line in summary_lines(report))
    assert "streamed for prompts" in repr(model)


def test_without_streaming_the_cpu_reads_its_layers(load, expected, gpu):
    tokens, logits = (whole[:9] for whole in expected("qwen35"))
    model = load("qwen35", gpu, **SMALL, gpu_layers=2, op_offload=False)
    assert nmse(model.logits(tokens), logits) < 1e-4
    assert [(graph["splits"], graph["streamed_bytes"]) for graph in explain(model._runner).values()] == [(2, 0)] * 2


def test_the_shared_expert_runs_while_the_cpu_has_the_others(load, gpu):
    def step(item):
        if not isinstance(item, Placed):
            return "to gpu" if item.device is gpu else "to cpu"
        return item.node.NAME if item.device is gpu else "cpu"

    items = load("qwen35moe", gpu, **SMALL, n_cpu_moe=1)._runner.programs[Kind(Family.DECODE, 1)].plan.items
    steps = [step(item) for item in items]
    after_routing = steps[steps.index("route") + 1 : steps.index("mix_experts")]
    assert after_routing[0] == "to cpu" and after_routing[-4:] == ["mul_mat", "cpu", "cpu", "to gpu"]
    assert steps.count("to cpu") == 2


@given(st.lists(st.integers(1, 9), max_size=30), st.integers(9, 30))
def test_nothing_in_the_ring_is_overwritten_before_it_has_left(sizes, room):
    starts, waits_for = ring_places(sizes, room)
    for index, (start, size, gone) in enumerate(zip(starts, sizes, waits_for, strict=True)):
        assert gone < index and start + size <= room
        assert all(starts[i] + sizes[i] <= start or start + size <= starts[i] for i in range(gone + 1, index))
    assert waits_for == sorted(waits_for)


def test_a_reply_is_the_same_on_two_gpus(endless, prompt):
    one, two = (endless("qwen35", device, **SMALL) for device in ("gpu-sim", "gpu-sim:0,gpu-sim:1"))
    assert {need.operand.buffer.device for need in two._runner.needs} == {"gpu-sim", "gpu-sim:1"}
    replies = (model.generate(prompt(5), max_tokens=3, seed=1).token_ids for model in (one, two))
    assert next(replies) == next(replies)


def test_a_step_of_any_size_streams(load, gpu):
    """Or the tail of a resumed prompt would get the CPU's bits."""
    programs = load("qwen35moe", gpu, **SMALL, gpu_layers=3, n_cpu_moe=4)._runner.programs
    for kind in (kind for kind in programs.kinds() if kind.family is Family.PREFILL):
        assert [p.node.NAME for p in programs.plan(kind).placed if p.device is not gpu] == ["get_rows"]
