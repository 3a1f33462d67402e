import pickle

import numpy as np
import pytest
import torch

import bitlane as bl
import bitlane.torch as bt


def reference(data, name):
    expected = np.load(data / f"{name}.npz")
    return data / f"{name}.gguf", torch.tensor(expected["tokens"])[None].long(), expected["logits"]


@pytest.mark.parametrize(
    ("name", "bound"), [("llama", 1e-4), ("qwen3", 1e-4), ("qwen35", 1e-4), ("qwen35-mixed", 6e-3)]
)
@torch.no_grad()
def test_reference_logits(name, bound, where, data, nmse):
    path, tokens, expected = reference(data, name)
    model = bt.from_pretrained(path, device=where)
    assert nmse(model(tokens.to(where)).logits[0], expected) < bound
    assert not {type(layer) for layer in model.modules()} & {torch.nn.Linear, torch.nn.Embedding}
    assert (model.lm_head.packed is model.get_input_embeddings().packed) == (name != "llama")


@torch.no_grad()
def test_biases_and_scaled_frequencies(data, write_gguf, nmse):
    path, tokens, _ = reference(data, "llama")
    file = bl.read_gguf(path)
    tensors = {name: (tensor.dequantize(), "F32") for name, tensor in file.tensors.items()}
    tensors |= {"blk.1.attn_q.bias": (torch.randn(64), "F32"), "rope_freqs.weight": (1 + torch.rand(16), "F32")}
    path, _ = write_gguf(tensors, "llama", **{k: v for k, v in file.metadata.items() if k.startswith("llama.")})
    assert (
        nmse(bt.from_pretrained(path)(tokens).logits[0], bl.load(path, device="cpu").logits(tokens[0].tolist())) < 1e-4
    )


def test_permuted_activations_survive_storage(data):
    path, tokens, _ = reference(data, "qwen35-mixed")
    model = bt.from_pretrained(path, dtype=torch.bfloat16)
    twin = pickle.loads(pickle.dumps(model))
    twin.load_state_dict(model.state_dict())
    assert torch.equal(twin.generate(tokens[:, :5], max_new_tokens=3), model.generate(tokens[:, :5], max_new_tokens=3))


def test_another_architecture_is_refused(data):
    with pytest.raises(bl.BitlaneError, match="'mamba', and from_pretrained knows llama, qwen3, qwen35"):
        bt.from_pretrained(data / "mamba.gguf")


def test_a_lora_trains_over_packed_layers(where, data):
    from peft import LoraConfig, get_peft_model

    path, tokens, _ = reference(data, "qwen35-mixed")
    model = get_peft_model(bt.from_pretrained(path, device=where), LoraConfig(target_modules="all-linear"))
    trained = {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    optimizer, tokens, losses = torch.optim.Adam(trained.values(), 5e-3), tokens[:, :16].to(where), []
    for _ in range(4):
        optimizer.zero_grad()
        losses.append(model(tokens, labels=tokens).loss)
        losses[-1].backward()
        optimizer.step()
    assert losses[-1] < 0.7 * losses[0]
    assert all("lora" in name and parameter.grad.any() for name, parameter in trained.items())
    with pytest.raises(bl.BitlaneError, match="keep an adapter unmerged"):
        model.merge_adapter()


def test_smollm2_chats_in_the_example(run_example, capsys):
    run_example("transformers_chat.py", "What is the capital of France? Answer briefly.", "--device", "cpu")
    reply = capsys.readouterr().out
    assert "Paris" in reply
    assert len(reply) < 100  # it stopped at the end of its turn


@pytest.mark.gpu
@torch.no_grad()
def test_moving_between_devices_keeps_the_output(data, nmse):
    path, tokens, expected = reference(data, "qwen35-mixed")
    model = bt.from_pretrained(path)
    before = model(tokens).logits
    assert nmse(model.cuda()(tokens.cuda()).logits[0], expected) < 6e-3
    assert torch.equal(model.cpu()(tokens).logits, before)
