import copy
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
def test_biases_and_scaled_frequencies(data, write_gguf, nmse, tmp_path):
    path, tokens, _ = reference(data, "llama")
    file = bl.read_gguf(path)
    tensors = {name: (tensor.dequantize(), "F32") for name, tensor in file.tensors.items()}
    tensors |= {"blk.1.attn_q.bias": (torch.randn(64), "F32"), "rope_freqs.weight": (1 + torch.rand(16), "F32")}
    path, _ = write_gguf(tensors, "llama", **{k: v for k, v in file.metadata.items() if k.startswith("llama.")})
    assert (
        nmse(bt.from_pretrained(path)(tokens).logits[0], bl.load(path, device="cpu").logits(tokens[0].tolist())) < 1e-4
    )
    with pytest.raises(bl.BitlaneError, match="configuration cannot hold"):
        bt.from_pretrained(path).save_pretrained(tmp_path / "saved")
    assert not (tmp_path / "saved").exists()


@torch.no_grad()
def test_scaled_and_stacked_matrices(data, write_gguf, nmse):
    path, tokens, expected = reference(data, "qwen3")
    file = bl.read_gguf(path)
    tensors = {name: tensor.dequantize() for name, tensor in file.tensors.items()}
    tensors["blk.0.attn_qkv.weight"] = np.concatenate([tensors.pop(f"blk.0.attn_{part}.weight") for part in "qkv"])
    for matrix in ("token_embd", "blk.0.attn_qkv", "blk.1.ffn_down"):
        tensors[f"{matrix}.weight"] *= 8
        tensors |= {f"{matrix}.scale": np.float32([1 / 8]), f"{matrix}.input_scale": np.float32([0.02])}
    keys = {key: value for key, value in file.metadata.items() if key.startswith("qwen3.")}
    path, _ = write_gguf({name: (tensor, "F32") for name, tensor in tensors.items()}, "qwen3", **keys)
    assert nmse(bt.from_pretrained(path)(tokens).logits[0], expected) < 1e-4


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


@pytest.mark.parametrize("whole", ["lm_head", "embed_tokens", "mlp"])
def test_modules_to_save_train_and_load_again(whole, data, tmp_path):
    from peft import LoraConfig, PeftModel, get_peft_model

    path, tokens, _ = reference(data, "qwen3")
    model = get_peft_model(bt.from_pretrained(path), LoraConfig(target_modules=["q_proj"], modules_to_save=[whole]))
    before = model(tokens, labels=tokens)
    before.loss.backward()
    trained = [parameter for name, parameter in model.named_parameters() if whole in name and parameter.requires_grad]
    assert trained and all(parameter.grad.any() for parameter in trained)
    torch.optim.SGD(trained, 0.1).step()
    model.save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(bt.from_pretrained(path), tmp_path)
    assert torch.equal(loaded(tokens).logits, model(tokens).logits)
    assert not torch.equal(loaded(tokens).logits, before.logits)
    with model.disable_adapter():
        assert torch.equal(model(tokens).logits, bt.from_pretrained(path)(tokens).logits)


@pytest.mark.parametrize("name", ["llama", "qwen3", "qwen35", "qwen35-mixed"])
@torch.no_grad()
def test_transformers_loads_what_is_saved(name, data, tmp_path, nmse):
    from transformers import AutoModelForCausalLM

    path, tokens, expected = reference(data, name)
    model = bt.from_pretrained(path)
    model.save_pretrained(tmp_path, **({"state_dict": model.state_dict()} if name == "qwen3" else {}))
    assert nmse(AutoModelForCausalLM.from_pretrained(tmp_path)(tokens).logits[0], expected) < 1e-4
    assert model.state_dict()["lm_head.weight"].dtype == torch.uint8


@pytest.mark.parametrize("name", ["llama", "qwen3"])
def test_packed_weights_are_counted(name, data):
    tensors = bl.read_gguf(data / f"{name}.gguf").tensors
    sizes = {name: np.prod(tensor.shape) for name, tensor in tensors.items()}
    model = bt.from_pretrained(data / f"{name}.gguf")
    for twin in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert twin.num_parameters() == sum(sizes.values())
    assert model.num_parameters(exclude_embeddings=True) == sum(sizes.values()) - sizes["token_embd.weight"]
    assert model.num_parameters(only_trainable=True) == sum(size for key, size in sizes.items() if "norm" in key)
    assert model.get_memory_footprint() == pytest.approx(sum(tensor.nbytes for tensor in tensors.values()), rel=0.05)


@pytest.mark.parametrize("option", [{"device": "gpu"}, {"device": 1.5}, {"dtype": torch.int8}, {"dtype": [1]}], ids=str)
def test_bad_options_are_named(option, data):
    with pytest.raises(bl.BitlaneError, match=next(iter(option))):
        bt.from_pretrained(data / "llama.gguf", **option)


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
