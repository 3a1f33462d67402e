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
def expected(data):
    def tokens_and_logits(name):
        with np.load(data / f"{name}.npz") as stored:
            return stored["tokens"].tolist(), stored["logits"]

    return tokens_and_logits
