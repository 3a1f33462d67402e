import pytest

import bitlane as bl
from bitlane.backends import open_device


@pytest.fixture
def small_gpu(load, monkeypatch):
    """A GPU with a byte too few for three layers of llama."""
    gpu = open_device("gpu-sim")
    needed = load("llama", gpu, gpu_layers=3, context=256)._runner.budget.bytes_on(gpu)
    monkeypatch.setattr(gpu, "free_memory", lambda: needed - 1)
    return gpu


def test_as_many_layers_as_fit_go_to_the_gpu(load, small_gpu, caplog):
    assert "2 of 4 layers" in repr(load("llama", small_gpu, context=256))
    assert caplog.messages == ["only 2 of 4 layers fit on gpu-sim; the rest run on the CPU"]


@pytest.mark.parametrize("settings", [{"gpu_layers": 3}, {"strict": True}], ids=str)
def test_too_little_memory_gives_the_bytes_and_the_flag(load, small_gpu, settings):
    with pytest.raises(bl.BitlaneError, match=r"gpu-sim: [\d,]+ bytes are needed.*-ngl"):
        load("llama", small_gpu, context=256, **settings)


def test_the_default_context_suits_the_memory(load, monkeypatch):
    assert load("mamba")._runner.context == 2**20
    assert load("llama")._runner.context == 4096
    monkeypatch.setattr("bitlane.engine.budget.DEFAULT_CONTEXTS", (4096, 2048, 1024))
    cpu, sizes = open_device("cpu"), {n: load("llama", context=n)._runner.budget for n in (1024, 2048)}
    spare = 2 * (sizes[2048].bytes_on(cpu) - sizes[1024].bytes_on(cpu))
    monkeypatch.setattr(cpu, "free_memory", lambda: sizes[1024].bytes_on(cpu) + spare)
    assert load("llama")._runner.context == 2048


@pytest.mark.parametrize("options", [{"context": 0}, {"gpu_layers": -2}, {"threads": 0}, {"device": "tpu"}], ids=str)
def test_bad_settings_are_refused(data, options):
    with pytest.raises(bl.BitlaneError, match=next(iter(options))):
        bl.load(data / "llama.gguf", **options)
