"""Where memory is ample, a model keeps its codebook types in a wider layout, and that changes no result."""

from dataclasses import replace

import numpy as np
import pytest

from bitlane import ops
from bitlane.backends import open_device
from bitlane.harness.case import random_weights
from bitlane.harness.check import link
from bitlane.harness.explain import explain, summary_lines
from bitlane.quants import FORMATS, Family
from bitlane.tensor import F32, Role

CODEBOOK_FORMATS = [row for row in FORMATS.values() if row.family in (Family.GRID, Family.SHIFTED)]


def gains(cpu):
    return cpu.isa in ("avx2", "neon")


def says_widened(model):
    return any(line.startswith("widened") for line in summary_lines(explain(model._runner)))


@pytest.mark.parametrize("format", CODEBOOK_FORMATS, ids=str)
def test_widened_weights_give_the_same_bits(cpu, format):
    cpu, rng = open_device(f"cpu@{cpu.isa}", 2), np.random.default_rng(0)
    blocks, values = random_weights(format.name, (37, 1280))
    narrow = cpu.pack(format, blocks)
    assert bool(cpu.widened_bytes(narrow)) == gains(cpu)
    if not gains(cpu):
        return
    wide = replace(narrow, widened_from=lambda: blocks)
    wide.buffer = cpu.widen(wide)
    assert narrow.buffer.nbytes < wide.buffer.nbytes == cpu.widened_bytes(narrow) <= 40 * 1280 * 4.2 / 8
    np.testing.assert_array_equal(cpu.unpack(wide), blocks)
    decoded = cpu.zeros(values.shape, F32, Role.PORT)
    with ops.trace() as nodes:
        ops.dequantize(wide, decoded)
    link(nodes, cpu).run()
    np.testing.assert_array_equal(cpu.download(decoded), values)
    for tokens in (1, 7, 40):
        x = cpu.upload(rng.standard_normal((tokens, 1280), np.float32))
        outs = tuple(cpu.zeros((tokens, 37), F32, Role.PORT) for _ in range(2))
        link([ops.MulMat(outs=outs, weights=(narrow, wide), x=x)], cpu).run()
        np.testing.assert_array_equal(*map(cpu.download, outs))


def test_a_model_widens_only_in_ample_memory_and_says_so(cpu, load, prompt, monkeypatch):
    settings = {"device": f"cpu@{cpu.isa}", "threads": 1, "context": 256, "parallel": 1, "state_slots": 14}
    wide, narrow = load("qwen35-mixed", **settings), load("qwen35-mixed", disabled=["widen"], **settings)
    assert (says_widened(wide), says_widened(narrow)) == (gains(cpu), False)
    np.testing.assert_array_equal(wide.logits(prompt(20)), narrow.logits(prompt(20)))
    host = wide._runner.budget.host
    monkeypatch.setattr(host, "free_memory", lambda: wide._runner.budget.bytes_on(host))
    assert not says_widened(load("qwen35-mixed", **settings))


def test_many_threads_have_no_need_of_it(cpu):
    weight = cpu.pack(FORMATS["IQ3_S"], random_weights("IQ3_S", (8, 256))[0])
    assert not open_device(f"cpu@{cpu.isa}", 16).widened_bytes(weight)


def test_a_fallback_gets_the_blocks_of_widened_weights(load, prompt):
    disabled = ["mul_mat_vector", "mul_mat_batch", "mul_mat_gemm", "mul_mat_amx"]
    wide, narrow = (load("qwen35-mixed", threads=1, disabled=disabled + more) for more in ([], ["widen"]))
    np.testing.assert_array_equal(wide.logits(prompt(3)), narrow.logits(prompt(3)))
