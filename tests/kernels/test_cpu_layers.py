"""What the shared cases leave out: ragged sizes, every way of sharing work out, and replays."""

import pytest

from bitlane.backends import open_device
from bitlane.harness.case import Inputs
from bitlane.harness.cases import layers
from bitlane.harness.cases.batches import UNEVEN_PROMPTS, UNEVEN_REPLIES, one
from bitlane.harness.check import check, link, nmse

RAGGED = [
    layers.rms_norm(40, 3, 101),
    layers.rope(one(5, 77), 3, 100, 26, adjacent=True),
    layers.rope(one(5, 1_000_000), 3, 100, 38, adjacent=False),
    layers.store_cache(one(3, 5), 2, 21),
    layers.prepare_attention(one(90), 5, 1, 40, 20, llama=False),
    *(layers.attention(one(n, 290), 10, 2, size, gate=True) for n in (1, 50) for size in (6, 96, 100)),
    layers.attention(one(200), 4, 2, 16),
    *(layers.causal_conv(one(9), 2099, width, bias=True, silu=True) for width in (2, 7)),
    *(layers.conv_update(one(n), 2099, model) for n in (1, 6) for model in ("lfm2", "mamba")),
    *(layers.delta_rule(one(n), 3, 18, 44) for n in (2, 9, 32)),
    layers.delta_rule(one(17), 1, 1, 12),
    *(layers.selective_scan(one(7), 203, size) for size in (5, 16, 40)),
    *(layers.attention(layout, 10, 2, 100) for layout in (UNEVEN_REPLIES, UNEVEN_PROMPTS)),
    *(layers.delta_rule(layout, 3, 6, 44) for layout in (UNEVEN_REPLIES, UNEVEN_PROMPTS)),
    layers.route(300, 61, 61),
    layers.mix_experts(30, 3, 301, residual=True),
]


def results(case, device):
    nodes = Inputs(device, []).build(case)
    link(nodes, device).run()
    return [device.download(out).tobytes() for node in nodes for out in node.writes()]


@pytest.mark.parametrize("case", RAGGED, ids=str)
def test_ragged_sizes_need_no_dense_copy(case, cpu):
    outcome = check(case, cpu, disabled={"densify"})
    assert outcome.status == "OK", outcome


@pytest.mark.parametrize("threads", [1, 7, 64])
@pytest.mark.parametrize("case", RAGGED, ids=str)
def test_any_count_of_threads_gives_the_same_bits(case, threads):
    device = open_device("cpu", threads)
    outcome = check(case, device)
    assert outcome.status == "OK", outcome
    assert results(case, device) == results(case, open_device("cpu", 2))


@pytest.mark.parametrize(
    ("case", "disabled", "kernel"),
    [
        (layers.attention(one(70, 100), 6, 2, 64), "attention_tiled", "attention_split"),
        (layers.delta_rule(one(40), 1, 2, 32), "delta_scan", "delta_step"),
    ],
    ids=str,
)
def test_decode_kernels_take_a_large_batch(case, disabled, kernel, cpu):
    outcome = check(case, cpu, disabled={disabled})
    assert (outcome.status, outcome.kernels) == ("OK", (kernel,))


@pytest.mark.parametrize("tokens", [1, 40])
def test_one_attention_program_serves_every_depth(tokens, cpu, attention_at_depth):
    actual, expected = attention_at_depth(cpu, tokens=tokens, heads=3, size=32, capacity=512)
    for depth in (511, 0, 31, 32, 63, 64, 65, 255, 256, 1) if tokens == 1 else (448, 0, 64, 20, 256):
        assert nmse(actual(depth), expected(depth)) < 1e-10, depth
