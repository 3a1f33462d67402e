import runpy
from pathlib import Path

import gguf
import numpy as np
import pytest
import torch

import bitlane as bl
from bitlane.harness.case import random_weights


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def where(request):
    """Each of PyTorch's devices."""
    return request.param


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(scope="session")
def nmse():
    def nmse(actual, expected):
        actual, expected = (torch.as_tensor(tensor).detach().cpu().double() for tensor in (actual, expected))
        assert actual.shape == expected.shape
        return float((actual - expected).square().sum() / expected.square().sum())

    return nmse


@pytest.fixture(scope="session")
def draw():
    """A random QTensor and its values. The rows are no whole number of any device's tiles."""

    def draw(type="Q4_K", shape=(37, 256), device="cpu", seed=0):
        blocks, values = random_weights(type, shape, seed)
        return bl.QTensor.from_blocks(blocks, type, device=device), torch.tensor(values, device=device)

    return draw


@pytest.fixture
def write_gguf(tmp_path):
    """Writes {name: (tensor, type)}, and returns the path and the tensors as they decode."""

    def write(tensors, architecture="test", **metadata):
        path, decoded = tmp_path / "model.gguf", {}
        writer = gguf.GGUFWriter(path, architecture)
        for key, value in metadata.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, (tensor, type) in tensors.items():
            type = gguf.GGMLQuantizationType[type]
            blocks = gguf.quantize(np.asarray(torch.as_tensor(tensor).detach()), type)
            writer.add_tensor(name, blocks, raw_dtype=type)
            decoded[name] = torch.tensor(gguf.dequantize(blocks, type))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path, decoded

    return write


@pytest.fixture
def run_example(monkeypatch):
    def run(name, *arguments):
        monkeypatch.setattr("sys.argv", [name, *map(str, arguments)])
        runpy.run_path(str(Path(__file__).parents[2] / "examples" / name), run_name="__main__")

    return run
