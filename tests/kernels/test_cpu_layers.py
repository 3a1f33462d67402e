"""What the shared cases leave out: ragged sizes, every way of sharing work out, and replays."""

import pytest

from bitlane.backends import open_device
from bitlane.harness.case import Inputs
from bitlane.harness.cases import layers
from bitlane.harness.check import check, link, nmse

RAGGED = [
    layers.rms_norm(40, 3, 101),
    layers.rope(5, 3, 100, 26, 77, adjacent=True),
    layers.rope(5, 3, 100, 38, 1_000_000, adjacent=False),
    layers.store_cache(3, 2, 21, 5),
    layers.prepare_attention(90, 5, 1, 40, 20, llama=False),
    *(layers.attention(n, 10, 2, size, 290, gate=True) for n in (1, 50) for size in (6, 96, 100)),
    layers.attention(200, 4, 2, 16, 0),
    *(layers.causal_conv(9, 2099, width, bias=True, silu=True) for width in (1, 2, 7)),
    *(layers.conv_update(n, 2099, model) for n in (1, 6) for model in ("lfm2", "mamba")),
    *(layers.delta_rule(n, 3, 18, 44) for n in (2, 9, 32)),
    layers.delta_rule(17, 1, 1, 12),
    *(layers.selective_scan(7, 203, size) for size in (5, 16, 40)),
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
def test_any_count_of_threads_is_right_and_repeatable(case, threads):
    device = open_device("cpu", threads)
    outcome = check(case, device)
    assert outcome.status == "OK", outcome
    assert results(case, device) == results(case, device)


@pytest.mark.parametrize(
    ("case", "disabled", "kernel"),
    [
        (layers.attention(70, 6, 2, 64, 100), "attention_tiled", "attention_split"),
        (layers.delta_rule(40, 1, 2, 32), "delta_scan", "delta_step"),
    ],
    ids=str,
)
def test_decode_kernels_take_a_large_batch(case, disabled, kernel, cpu):
    outcome = check(case, cpu, disabled={disabled})
    assert (outcome.status, outcome.kernels) == ("OK", (kernel,))


@pytest.mark.parametrize("tokens", [1, 40])
def test_one_attention_program_serves_every_depth(tokens, cpu, attention_at_depth):
    actual, expected = attention_at_depth(cpu, tokens=tokens, heads=3, size=32, capacity=512)
    for depth in (512 - tokens, 0, 31, 32, 63, 64, 65, 255, 256, 1):
        assert nmse(actual(depth), expected(depth)) < 1e-10, depth
