"""A checkpoint that transformers saved gives the logits that transformers does."""

import json

import pytest
import torch
from transformers import ZambaConfig, ZambaForCausalLM

import bitlane as bl
from bitlane.files.convert import convert
from bitlane.harness.check import nmse

TOKENS = list(range(3, 23))


@pytest.fixture
def zamba(checkpoint):
    """Its folder and its logits, with other sizes than the reference model's."""
    torch.manual_seed(0)
    sizes = {"hidden_size": 48, "intermediate_size": 80, "num_attention_heads": 6, "num_key_value_heads": 3}
    layers = {"num_hidden_layers": 6, "attn_layer_period": 3, "attn_layer_offset": 1, "n_mamba_heads": 3}
    model = ZambaForCausalLM(ZambaConfig(vocab_size=320, mamba_d_state=8, **sizes, **layers)).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += torch.randn_like(parameter) * 0.1
        logits = model(torch.tensor([TOKENS]), use_cache=False).logits[0].numpy()
    model.save_pretrained(checkpoint.save())
    return checkpoint.folder, logits


@pytest.mark.parametrize(("type", "bound", "lists_layers"), [("F16", 1e-4, True), ("Q8_0", 6e-3, False)])
def test_logits(zamba, tmp_path, type, bound, lists_layers):
    folder, logits = zamba
    if not lists_layers:
        config = json.loads((folder / "config.json").read_text())
        del config["layers_block_type"]
        (folder / "config.json").write_text(json.dumps(config))
    convert(folder, tmp_path / "zamba.gguf", type)
    with bl.load(tmp_path / "zamba.gguf", device="cpu", context=32, parallel=1, strict=True) as model:
        assert nmse(model.logits(TOKENS), logits) < bound
