import json
from pathlib import Path

import gguf
import numpy as np
import pytest
from safetensors.numpy import save_file
from tokenizers import Tokenizer, models, pre_tokenizers, trainers

from bitlane.files.gguf_file import read_gguf

PARTS = {
    "token_embd": "model.embed_tokens",
    "output_norm": "model.norm",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
    "attn_output": "self_attn.o_proj",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}


@pytest.fixture(scope="session")
def llama():
    """A model that llama.cpp's converter wrote."""
    return read_gguf(Path(__file__).parents[1] / "data" / "llama.gguf")


class Checkpoint:
    """The same model as transformers would save it. Tests change it, then call `save`."""

    def __init__(self, folder, llama):
        self.folder = folder
        self.config = {
            "model_type": "llama",
            "hidden_size": 64,
            "intermediate_size": 96,
            "num_hidden_layers": 4,
            "num_attention_heads": 2,
            "num_key_value_heads": 1,
            "max_position_embeddings": 4096,
            "rms_norm_eps": 1e-5,
            "vocab_size": 320,
        }
        self.tensors = {}
        for name, stored in llama.stored.items():
            values = gguf.dequantize(stored.blocks, gguf.GGMLQuantizationType[stored.type])
            *block, part, _ = name.split(".")
            if part in ("attn_q", "attn_k"):  # each head's even rows, then its odd ones
                heads = values.reshape(-1, 32, 64)
                values = np.concatenate([heads[:, 0::2], heads[:, 1::2]], axis=1).reshape(values.shape)
            layer = f"model.layers.{block[1]}." if block else ""
            self.tensors[f"{layer}{PARTS[part]}.weight"] = values
        self.tokenizer = Tokenizer(models.BPE())
        self.tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
        trainer = trainers.BpeTrainer(
            special_tokens=["<s>", "</s>"],
            initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        self.tokenizer.train_from_iterator(["the cat sat on the mat 1234"], trainer)

    def save(self, shards=1, dtype=np.float32):
        self.folder.mkdir(parents=True, exist_ok=True)
        self.tokenizer.save(str(self.folder / "tokenizer.json"))
        documents = {
            "config.json": self.config,
            "tokenizer_config.json": {
                "bos_token": "<s>",
                "eos_token": "</s>",
                "chat_template": "{{ messages }}",
            },
        }
        files = [f"model-{index}.safetensors" for index in range(shards)] if shards > 1 else ["model.safetensors"]
        homes = {name: files[index % shards] for index, name in enumerate(self.tensors)}
        for file in files:
            save_file(
                {name: self.tensors[name].astype(dtype) for name in homes if homes[name] == file},
                self.folder / file,
            )
        if shards > 1:
            documents["model.safetensors.index.json"] = {"weight_map": homes}
        for name, document in documents.items():
            (self.folder / name).write_text(json.dumps(document))
        return self.folder


@pytest.fixture
def checkpoint(tmp_path, llama):
    return Checkpoint(tmp_path / "checkpoint", llama)
