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


def two_layers():
    return nn.Sequential(nn.Linear(32, 32, device="meta"), nn.Linear(32, 4, device="meta"))


def under(prefix):
    return {prefix + name: (torch.randn(tensor.shape), "F32") for name, tensor in two_layers().state_dict().items()}


@pytest.mark.parametrize("named", [False, True])
def test_one_model_is_taken_from_a_whole_checkpoint(named, write_gguf):
    others = {"vae.0.weight": (torch.randn(3, 32), "F32"), "vae.conv.weight": (torch.randn(3, 32), "F32")}
    path, decoded = write_gguf(under("model.denoiser.") | others)
    names = {name: f"model.denoiser.{name}" for name in under("")} if named else None
    assert torch.equal(bt.load_into(two_layers(), path, names)[1].weight, decoded["model.denoiser.1.weight"])


def test_names_choose_between_two_models_that_fit(write_gguf):
    path, decoded = write_gguf(under("model.") | under("ema."))
    with pytest.raises(bl.BitlaneError, match=r"both 'model\.' and 'ema\.'"):
        bt.load_into(two_layers(), path)
    assert torch.equal(bt.load_into(two_layers(), path, {"ema.0.bias": "0.bias"})[1].bias, decoded["ema.1.bias"])


def test_a_stray_tensor_under_the_prefix_is_refused(write_gguf):
    path, _ = write_gguf(under("model.") | {"model.2.bias": (torch.randn(4), "F32")})
    with pytest.raises(bl.BitlaneError, match=r"extra: model\.2\.bias"):
        bt.load_into(two_layers(), path)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"module": None}, "not NoneType"),
        ({"module": nn.LazyLinear(3)}, "lazy"),
        ({"names": ["a"]}, "give a dict"),
        ({"device": "gpu"}, "cannot use the device 'gpu'"),
        ({"device": "cuda:99"}, "cannot use the device"),
        ({"device": "meta"}, "meta"),
    ],
)
def test_bad_arguments_are_named(arguments, message, write_gguf):
    with pytest.raises(bl.BitlaneError, match=message):
        bt.load_into(**{"module": two_layers(), "path": write_gguf(under(""))[0]} | arguments)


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
