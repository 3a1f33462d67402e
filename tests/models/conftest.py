import re

import gguf
import numpy as np
import pytest

import bitlane as bl

Q8_0 = gguf.GGMLQuantizationType.Q8_0


class Draft:
    """A reference model, which a test changes and then saves. Tensors of uint8 are Q8_0."""

    def __init__(self, source, path):
        file = bl.read_gguf(source)
        self.source, self.path, self.metadata = source, path, dict(file.metadata)
        self.architecture = self.metadata.pop("general.architecture")
        self.tensors = {
            name: stored.blocks.view({"F32": np.float32, "F16": np.float16}[stored.type])
            for name, stored in file.stored.items()
        }

    def set(self, settings):
        """None removes a key."""
        self.metadata |= {f"{self.architecture}.{key}": value for key, value in settings.items()}
        return self

    def named(self, pattern):
        return [name for name in self.tensors if re.search(pattern, name)]

    def save(self, integers=gguf.GGUFValueType.INT32, alignment=32, **options):
        writer = gguf.GGUFWriter(self.path, self.architecture, **options)
        writer.add_custom_alignment(alignment)
        for key, value in self.metadata.items():
            if isinstance(value, list):
                writer.add_key_value(key, value, gguf.GGUFValueType.ARRAY, integers if type(value[0]) is int else None)
            elif value is not None:
                writer.add_key_value(key, value, integers if type(value) is int else gguf.GGUFValueType.get_type(value))
        for name, values in self.tensors.items():
            writer.add_tensor(name, values, raw_dtype=Q8_0 if values.dtype == np.uint8 else None)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return self.path


@pytest.fixture
def draft(data, tmp_path):
    return lambda name: Draft(data / f"{name}.gguf", tmp_path / "mon modèle.gguf")
