import copy
import io
import pickle
import pickletools

import numpy as np
import pytest
import safetensors.torch
import torch
from torch import nn
from torch.autograd import forward_ad

import bitlane as bl
import bitlane.torch as bt
from bitlane.quants import FLOAT_TYPES, FORMATS


@pytest.fixture
def tied(draw, where):
    weights = draw(device=where)[0]
    model = nn.Sequential(bt.Embedding(weights), bt.Linear(weights, torch.randn(37)))
    model[1].weight = model[0].weight
    return model


@pytest.fixture
def ids(where):
    return torch.tensor([[0, 36, 5]], device=where)


def through_torch_save(value, **options):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


@pytest.mark.parametrize("type", [*FLOAT_TYPES, *FORMATS])
def test_every_type(type, draw, nmse):
    weights, dense = draw(type)
    x, bias, ids = torch.randn(3, 256), torch.randn(37), torch.tensor([36, 0])
    layer = bt.Linear(weights, bias)
    assert nmse(layer(x), x @ dense.T + bias) < 2e-4
    assert torch.equal(bt.Embedding(weights)(ids), dense[ids])
    assert np.array_equal(layer.state_dict()["weight"], weights.to_blocks())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
def test_any_batch_shape_and_strides(dtype, where, draw, nmse):
    weights, dense = draw(device=where)
    layer = bt.Linear(weights, bias := torch.randn(37, device=where))
    x = torch.randn(3, 256, 4, device=where).to(dtype)
    for view in (x[0, :, 0], x.permute(2, 0, 1), x[:1, :, 1].expand(5, -1), x.mT.contiguous()[:, ::2]):
        assert (out := layer(view)).dtype == dtype
        assert nmse(out, view.float() @ dense.T + bias) < 2e-4
    assert layer(x.mT[:0]).shape == (0, 4, 37)


def test_an_embedding_takes_any_ids_and_follows_the_dtype(where, draw):
    weights, dense = draw(device=where)
    table, ids = bt.Embedding(weights).half(), torch.randint(37, (4, 6), device=where)
    for view in (ids, ids.T.int(), ids[0, 0], ids[0, ::2], ids[:0]):
        assert torch.equal(table(view), dense[view].half())


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda q: bt.Linear(q.dequantize()), "expected a QTensor"),
        (lambda q: bt.Linear(bl.QTensor.from_blocks(q.to_blocks()[None], q.type)), "give a matrix"),
        (lambda q: bt.Linear(q, torch.zeros(3)), "give 37 floats"),
        (lambda q: bt.Linear(q)(torch.zeros(2, 255)), "last axes must be equal"),
        (lambda q: bt.Linear(q)(torch.zeros(256).double()), "not float64"),
        (lambda q: bt.Linear(q).to("meta")(torch.zeros(256)), "weights are on meta"),
        (lambda q: bt.Embedding(q)(torch.tensor([37])), "no row 37"),
        (lambda q: bt.Embedding(q)(torch.tensor([1.0])), "give int32 or int64"),
        (lambda q: bt.Linear(q, "none"), "give an array of floats"),
        (lambda q: bt.Linear(q, np.ma.masked_all(37)), "mask"),
        (lambda q: bt.Linear(q)(np.ones(256, np.float32)), "not ndarray"),
        (lambda q: bt.Linear(q)(torch.nested.nested_tensor([torch.ones(2, 256)], layout=torch.jagged)), "memory"),
        (lambda q: bt.Embedding(q, dtype=torch.int8), "give torch.float32"),
        (lambda q: bt.Embedding(q)([1]), "not list"),
        (lambda q: bt.mul_mat(q, None), "not NoneType"),
        (lambda q: bt.mul_mat(q.dequantize(), torch.ones(256)), "not ndarray"),
        (lambda q: bt.concat(None), "needs a list"),
        (lambda q: bt.concat([torch.ones(1, requires_grad=True), np.ones(1)]), "not ndarray"),
        (lambda q: bt.concat([torch.ones(1, requires_grad=True)], axis="0"), "whole number"),
        (lambda q: bt.Linear(q).weight.requires_grad_(), "cannot be trained"),
        (lambda q: setattr(bt.Linear(q).weight, "requires_grad", True), "cannot be trained"),
        (lambda q: setattr(bt.Linear(q), "weight", nn.Parameter(torch.zeros(37, 256))), "cannot be written"),
        (lambda q: setattr(bt.Linear(q).weight, "data", torch.zeros(37, 256)), "cannot be written"),
    ],
)
def test_misuse_is_named(misuse, message, draw):
    with pytest.raises(bl.BitlaneError, match=message):
        misuse(draw()[0])


WRITES = {
    "in place": lambda w: w.data.add_(1),
    "item": lambda w: w.__setitem__(0, 0),
    "items": lambda w: w.__setitem__(([0, 1], 3), 0),
    "slice": lambda w: w.data[:1].zero_(),
    "transposed": lambda w: w.T.mul_(0),
    "view of a view": lambda w: w.reshape(-1)[::2].detach().fill_(0),
    "chunk": lambda w: w.chunk(2)[1].copy_(torch.tensor(0)),
    "row": lambda w: next(iter(w)).zero_(),
    "out": lambda w: torch.neg(torch.ones(256), out=w[0]),
    "foreach": lambda w: torch._foreach_zero_([w]),
    "init": lambda w: nn.init.normal_(w[2:]),
    "apply": lambda w: w[0].apply_(abs),
    "our copy": lambda w: bl.copy(torch.ones(256), w[0]),
    "numpy": lambda w: bl.copy(torch.ones(256), w[0].numpy()),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_no_write_is_lost(write, mode, draw):
    with mode(), pytest.raises(bl.BitlaneError, match="writ"):
        WRITES[write](bt.Linear(draw()[0]).weight)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_views_of_the_weight_read_and_their_copies_are_ordinary(mode, draw):
    weights, dense = draw()
    with mode():
        weight = bt.Linear(weights).weight
        assert weight[3].tolist() == dense[3].tolist()
        assert np.array_equal(weight[:, 1], dense[:, 1])
        assert torch.equal(bl.concat([weight.T, weight.T]), torch.cat([dense.T, dense.T]))
        assert torch.equal(bt.concat([weight]), dense)
        assert torch.equal(safetensors.torch.load(safetensors.torch.save({"rows": weight[:2]}))["rows"], dense[:2])
        for own in (weight[0].clone(), weight.to(torch.float64), weight[[0, 1]], copy.deepcopy(weight[0])):
            assert not own.zero_().any()
        assert torch.equal(weight, dense)


def test_the_weight_is_not_shared_through_dlpack(draw):
    weight = bt.Linear(draw()[0]).weight
    for tensor in (weight, weight[0]):
        with pytest.raises(bl.BitlaneError, match="clone"):
            torch.from_dlpack(tensor)


def test_float64_is_refused(draw):
    table = bt.Embedding(draw()[0]).double()
    for use in (lambda: table(torch.tensor([0])), table.weight.clone):
        with pytest.raises(bl.BitlaneError, match="float64"):
            use()


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_a_tangent_is_not_dropped(draw):
    layer, x = bt.Linear(draw()[0]), torch.ones(256)
    with forward_ad.dual_level():
        assert layer(x).shape == (37,)
        for use in (layer, lambda x: bt.concat([x, x])):
            with pytest.raises(bl.BitlaneError, match="tangent"):
                use(forward_ad.make_dual(x, torch.ones(256)))


def test_a_scale_is_stored_and_keeps_float16_in_range(draw, nmse):
    weights, dense = draw()
    layer, table = bt.Linear(weights), bt.Embedding(weights)
    layer.load_state_dict(layer.state_dict() | {"weight_scale": torch.tensor(2.0**-12)})
    table.load_state_dict(pickle.loads(pickle.dumps(layer)).state_dict())
    assert torch.equal(table(torch.arange(37)), dense * 2**-12) and torch.equal(layer.weight, dense * 2**-12)
    x = (dense[:2].sign() * 60_000).half()
    assert nmse(layer(x), x.float() @ dense.T * 2**-12) < 2e-4


def test_the_weight_reads_as_a_float_matrix(where, draw):
    weights, dense = draw(device=where)
    weight = bt.Linear(weights).bfloat16().weight
    assert (weight.shape, weight.dtype, weight.device) == (dense.shape, torch.bfloat16, dense.device)
    for read in (weight.T.T, copy.deepcopy(weight), through_torch_save(weight, weights_only=True)):
        assert torch.equal(read, dense.bfloat16())


@pytest.mark.parametrize(
    "duplicate",
    [copy.deepcopy, lambda m: pickle.loads(pickle.dumps(m)), lambda m: through_torch_save(m, weights_only=False)],
    ids=["deepcopy", "pickle", "torch.save"],
)
def test_a_copy_is_equal_tied_and_its_own(duplicate, tied, ids):
    twin = duplicate(tied.half())
    assert twin[0].packed is twin[1].packed
    assert torch.equal(twin(ids), tied(ids))
    twin.to("meta")
    assert tied(ids).dtype == torch.float16


def test_a_pickle_holds_blocks_and_public_names(draw):
    weights = draw()[0]
    pickled = pickle.dumps(nn.Sequential(bt.Embedding(weights), bt.Linear(weights)))
    assert weights.to_blocks().tobytes() in pickled
    assert {text for _, text, _ in pickletools.genops(pickled) if str(text).startswith("bitlane")} == {"bitlane.torch"}


@pytest.mark.parametrize(
    "store",
    [
        lambda state: through_torch_save(state, weights_only=True),
        lambda state: safetensors.torch.load(safetensors.torch.save(state)),
    ],
    ids=["torch.save", "safetensors"],
)
def test_a_stored_state_dict_loads_over_another_type(store, tied, ids, where, draw):
    other = draw("Q4_0", device=where)[0]  # as many bytes as Q4_K
    model = nn.Sequential(bt.Embedding(other), bt.Linear(other, torch.zeros(37)))
    model.load_state_dict(store(tied.state_dict()))
    assert torch.equal(model(ids), tied(ids))


def test_the_stored_form_is_fixed(draw):
    weights, dense = draw("Q8_0")
    layer = bt.Linear(draw()[0])
    layer.load_state_dict({"weight": torch.from_numpy(weights.to_blocks()), "weight_type": torch.tensor(8)})
    assert torch.equal(layer.weight, dense)


def test_a_state_dict_that_does_not_fit_is_refused(draw):
    weights, dense = draw()
    layer = bt.Linear(weights)
    for state, message in [
        ({}, "Missing key"),
        ({"weight": dense}, "give Q4_K blocks"),
        (layer.state_dict() | {"weight_type": torch.tensor(999)}, "999 is unknown"),
        (bt.Linear(draw(shape=(36, 256))[0]).state_dict(), r"uint8 \(37, 144\)"),
    ]:
        with pytest.raises(RuntimeError, match=message):
            layer.load_state_dict(state)
    assert torch.equal(layer.weight, dense)
    with pytest.raises(RuntimeError, match="288 weights is not whole Q4_K blocks"):
        bt.Linear(draw("Q8_0", (37, 288))[0]).load_state_dict(layer.state_dict())


@pytest.mark.parametrize("assign", [False, True])
def test_to_meta_and_back(assign, tied, ids, where):
    state, expected = tied.state_dict(), tied(ids)
    assert tied.to("meta")(ids.to("meta")).shape == expected.shape
    (tied if assign else tied.to_empty(device=where)).load_state_dict(state, assign=assign)
    assert torch.equal(tied(ids), expected)


@pytest.mark.gpu
def test_gpu_memory_is_pytorchs(draw):
    layer = bt.Linear(weights := draw(shape=(512, 1024))[0])
    before = torch.cuda.memory_allocated()
    layer.cuda()
    assert weights.nbytes <= torch.cuda.memory_allocated() - before <= 1.05 * weights.nbytes
    assert through_torch_save(layer, weights_only=False, map_location="cpu").weight.is_cpu
    with pytest.raises(bl.BitlaneError, match="weights are on cuda:0"):
        layer(torch.zeros(1024))
    layer.cpu()
    assert torch.cuda.memory_allocated() == before
