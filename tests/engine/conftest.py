import numpy as np
import pytest

from bitlane.engine import Model, Settings, open_runner


@pytest.fixture
def load(data):
    """Loads a reference model, with any of the engine's settings."""
    return lambda name, device="cpu", **settings: Model(
        open_runner(data / f"{name}.gguf", Settings(device=str(device), **settings))
    )


@pytest.fixture
def endless(load):
    """A model that never ends its text, as random weights otherwise may at any token."""

    def loaded(*args, **settings):
        model = load(*args, **settings)
        model._tokenizer.end_ids = frozenset()
        return model

    return loaded


@pytest.fixture
def prompt():
    """Tokens that each print one byte."""
    return lambda length, seed=0: np.random.default_rng(seed).integers(40, 120, length).tolist()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def real_device(request):
    return request.param


@pytest.fixture(params=["llama", "qwen35", "mamba"])
def kind(request):
    """A model with a cache, one with a recurrent state too, and one with only that."""
    return request.param


@pytest.fixture
def expected(data):
    def tokens_and_logits(name):
        with np.load(data / f"{name}.npz") as stored:
            return stored["tokens"].tolist(), stored["logits"]

    return tokens_and_logits


@pytest.fixture
def steps_of(monkeypatch):
    """Returns a list that gets the family and the spans of each step that a model runs from now on."""

    def watch(model):
        steps, read = [], model._runner.read
        monkeypatch.setattr(
            model._runner, "read", lambda step, *more: (steps.append((step.family, step.spans)), read(step, *more))
        )
        return steps

    return watch
