import pytest

import bitlane as bl
from bitlane.backends import open_device
from bitlane.harness.case import random_weights
from bitlane.quants import FORMATS


def test_the_default_context_suits_the_memory(load, monkeypatch):
    assert load("mamba")._runner.context == 2**20
    assert load("llama")._runner.context == 4096
    monkeypatch.setattr("bitlane.engine.fit.DEFAULT_CONTEXTS", (4096, 2048, 1024))
    cpu, sizes = open_device("cpu"), {n: load("llama", context=n, parallel=1)._runner.budget for n in (1024, 2048)}
    spare = 2 * (sizes[2048].bytes_on(cpu) - sizes[1024].bytes_on(cpu))
    monkeypatch.setattr(cpu, "free_memory", lambda: sizes[1024].bytes_on(cpu) + spare)
    assert load("llama")._runner.context == 2048


def test_the_pools_take_a_share_of_the_spare_memory(load, monkeypatch):
    cpu, least = open_device("cpu"), load("qwen35", context=256, parallel=1, state_slots=14)._runner.budget
    monkeypatch.setattr(cpu, "free_memory", lambda: least.bytes_on(cpu) + 10**6)
    default, asked = (load("qwen35", context=256, parallel=n)._runner.budget for n in (None, 64))
    assert 1 < default.parallel < 16 and asked.parallel == 64
    assert least.pages < default.pages < asked.pages and least.slots < default.slots < asked.slots
    assert default.bytes_on(cpu) <= least.bytes_on(cpu) + 10**6 / 4
    monkeypatch.setattr(cpu, "free_memory", lambda: least.bytes_on(cpu))
    assert len(load("qwen35", context=256, parallel=64).generate_many([[5] * 200] * 20, max_tokens=9)) == 20


@pytest.mark.parametrize("name", ["cpu", "gpu-sim"])
def test_a_budget_counts_the_padding_of_rows(name):
    device, (blocks, _) = open_device(name), random_weights("Q4_0", (3, 21, 704))
    weight = device.pack(FORMATS["Q4_0"], blocks)
    assert device.packed_bytes(weight) == weight.buffer.nbytes > blocks.nbytes


@pytest.mark.parametrize(
    "options", [{"context": 0}, {"gpu_layers": -2}, {"threads": 0}, {"parallel": 0}, {"device": "tpu"}], ids=str
)
def test_bad_settings_are_refused(data, options):
    with pytest.raises(bl.BitlaneError, match=next(iter(options))):
        bl.load(data / "llama.gguf", **options)
