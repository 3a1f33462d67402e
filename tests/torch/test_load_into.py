import pytest
import torch
from torch import nn

import bitlane as bl
import bitlane.torch as bt


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def network():
    """With a tied head, a layer that does more than ours, and one whose owner reads its weight."""
    model = nn.Sequential(
        nn.Embedding(10, 64),
        Doubled(64, 64),
        nn.TransformerEncoderLayer(64, 2, 32, batch_first=True),
        nn.Linear(64, 10, bias=False),
    )
    model[3].weight = model[0].weight
    return model.eval()


def quantized(model):
    return {name: (tensor, "Q8_0" if tensor.ndim > 1 else "F32") for name, tensor in model.named_parameters()}


def test_a_meta_model_gives_the_output_of_its_twin(where, write_gguf, nmse):
    path, decoded = write_gguf(quantized(twin := network()))
    twin.load_state_dict(decoded, strict=False)
    with torch.device("meta"):
        model = network()
    model[3].register_forward_hook(lambda layer, inputs, out: -out)
    assert bt.load_into(model, path, device=where) is model

    assert [type(layer) for layer in model] == [bt.Embedding, Doubled, nn.TransformerEncoderLayer, bt.Linear]
    assert model[0].packed is model[3].packed
    ids = torch.randint(10, (2, 5))
    assert nmse(model(ids.to(where)), -twin(ids)) < 2e-4
    with pytest.raises(bl.BitlaneError, match="already has packed layers"):
        bt.load_into(model, path)


def test_a_layer_may_have_two_names(write_gguf):
    path, decoded = write_gguf({"0.weight": (torch.randn(32, 32), "Q8_0")})
    model = bt.load_into(nn.Sequential(*[nn.Linear(32, 32, bias=False, device="meta")] * 2), path)
    assert type(model[1]) is bt.Linear
    assert torch.equal(model[1].weight, decoded["0.weight"])


@pytest.mark.parametrize("names", [{"proj.w": "weight"}, {"weight": "proj.w"}])
def test_names_go_either_way_round(names, write_gguf):
    path, decoded = write_gguf({"proj.w": (torch.randn(4, 32), "Q4_0"), "bias": (torch.randn(4), "BF16")})
    layer = bt.load_into(nn.Linear(32, 4, device="meta", dtype=torch.float16), path, names)
    assert torch.equal(layer.weight, decoded["proj.w"].half())
    assert torch.equal(layer.bias, decoded["bias"].half())


@pytest.mark.parametrize(
    ("layer", "kind"),
    [
        (nn.Conv2d(8, 8, 2, bias=False, device="meta"), nn.Conv2d),
        (nn.Linear(64, 4, bias=False, device="meta"), bt.Linear),
        (nn.Linear(16, 16, bias=False, device="meta"), nn.Linear),
    ],
    ids=["convolution", "rows of whole blocks", "rows within blocks"],
)
def test_a_reshaped_tensor_gets_its_shape_back(layer, kind, write_gguf):
    shape = list(layer.weight.shape)
    path, decoded = write_gguf({"weight": (torch.randn(1, 256), "Q8_0")}, **{"comfy.gguf.orig_shape.weight": shape})
    assert type(bt.load_into(layer, path)) is kind
    assert torch.equal(layer.weight, decoded["weight"].reshape(shape))


def test_all_faults_are_reported_before_anything_changes(write_gguf):
    tensors = quantized(network())
    tensors["stray"] = tensors.pop("1.bias")
    tensors["2.linear1.weight"] = (torch.zeros(64, 32), "Q8_0")
    with torch.device("meta"):
        model = network()
        model.register_buffer("table", torch.ones(3), persistent=False)
    report = r"missing: 1.bias; extra: stray; misshapen: 2.linear1.weight is \(64, 32\), not \(32, 64\); .*: table"
    with pytest.raises(bl.BitlaneError, match=report):
        bt.load_into(model, write_gguf(tensors)[0])
    assert type(model[0]) is nn.Embedding
    assert all(parameter.is_meta for parameter in model.parameters())
