import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import bitlane as bl
import bitlane.torch as bt


@pytest.mark.parametrize("op", ["mul_mat", "dense mul_mat", "concat", "get_rows", "dequantize"])
def test_opcheck(op, where, draw):
    weights, dense = draw(device=where)
    w = bt.Linear(weights).packed.data
    x = torch.randn(3, 2, 256, device=where).transpose(0, 1).requires_grad_()
    arguments = {
        "mul_mat": (w, x, "Q4_K", weights.shape),
        "dense mul_mat": (dense.requires_grad_(), x),
        "concat": ([x, torch.randn(2, 1, 256, device=where, requires_grad=True)], -2),
        "get_rows": (w, torch.tensor([[3, 36], [0, 3]], device=where), "Q4_K", weights.shape, torch.float16),
        "dequantize": (w, "Q4_K", weights.shape, torch.bfloat16),
    }
    outcomes = torch.library.opcheck(getattr(torch.ops.bitlane, op.split()[-1]), arguments[op])
    assert set(outcomes.values()) == {"SUCCESS"}


@pytest.mark.parametrize("packed", [True, False])
def test_mul_mat_has_the_gradients_of_the_dense_product(packed, where, draw, nmse):
    weights, dense = draw(device=where)
    x, grad = torch.randn(2, 3, 256, device=where, requires_grad=True), torch.randn(2, 3, 37, device=where)
    inputs = (x,) if packed else (x, dense.requires_grad_())
    actual = torch.autograd.grad(bt.mul_mat(weights if packed else dense, x), inputs, grad)
    for ours, theirs in zip(actual, torch.autograd.grad(x @ dense.T, inputs, grad), strict=True):
        assert nmse(ours, theirs) < 1e-10


def test_concat_has_the_value_and_the_gradients_of_cat(where):
    state, tokens = (torch.randn(shape, device=where, requires_grad=True) for shape in ((8, 3), (5, 8)))
    ours, theirs = bt.concat([state, tokens.T], axis=1), torch.cat([state, tokens.T], 1)
    assert torch.equal(ours, theirs)
    gradients = (torch.autograd.grad(out, (state, tokens), theirs.detach()) for out in (ours, theirs))
    assert all(map(torch.equal, *gradients))


def test_a_whole_graph_compiles(where, draw, nmse):
    table, layer = bt.Embedding(draw(device=where)[0]), bt.Linear(draw(device=where, seed=1)[0], torch.randn(37))
    first, second = (draw(device=where, seed=seed)[0] for seed in (2, 3))

    def model(ids, w):
        x = table(ids).to(layer.weight.dtype)
        return bt.concat([layer(x), bt.mul_mat(w, x), bt.mul_mat(second, x)], axis=1)

    # Inductor's C++ takes many seconds to build, and calls the ops just as this backend does.
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager" if where == "cpu" else "inductor")
    for tokens, w in ((2, first), (5, second)):
        ids = torch.arange(tokens, device=where)
        assert nmse(compiled(ids, w), model(ids, w)) < 1e-10


def test_a_tracer_sees_the_product(draw):
    layer, x = bt.Linear(draw()[0]), torch.randn(2, 256)
    assert torch.equal(make_fx(layer)(torch.zeros(2, 256))(x), layer(x))


def test_mismatched_operands_are_refused(draw):
    with pytest.raises(bl.BitlaneError, match="last axes must be equal"):
        bt.mul_mat(draw()[0], torch.zeros(2, 512, requires_grad=True))
    with pytest.raises(bl.BitlaneError, match="too few"):
        torch.ops.bitlane.mul_mat(torch.zeros(144, dtype=torch.uint8), torch.zeros(256), "Q4_K", (64, 256))
    with pytest.raises(bl.BitlaneError, match="other axes must be equal"):
        bt.concat([torch.zeros(2, 3, requires_grad=True), torch.zeros(2, 4)])


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 8, 600])
def test_a_cuda_graph_replays_on_new_input(tokens, draw):
    layer = bt.Linear(draw("IQ3_S", (512, 256), "cuda")[0], torch.randn(512))
    x = torch.zeros(tokens, 256, device="cuda", dtype=torch.float16)

    def model():
        return bt.concat([layer(x), x], axis=1)

    model()
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = model()
    x.normal_()
    layer.load_state_dict(bt.Linear(draw("IQ3_S", (512, 256), seed=1)[0], torch.randn(512)).state_dict())
    graph.replay()
    assert torch.equal(out, model())


@pytest.mark.gpu
@pytest.mark.parametrize("tokens", [1, 600])
def test_work_runs_on_the_current_stream(tokens, draw, nmse):
    weights, dense = draw(device="cuda")
    layer, x = bt.Linear(weights), torch.zeros(tokens, 256, device="cuda")
    layer(x)
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(20_000_000)
        out = layer(x.normal_())
        assert nmse(out, x @ dense.T) < 2e-4
