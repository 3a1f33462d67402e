"""What the op cases leave out: the greatest sums, and how the work is shared out."""

import numpy as np
import pytest

import bitlane as bl
from bitlane.backends import open_device
from bitlane.harness.case import Inputs, random_weights
from bitlane.harness.cases import weights as cases
from bitlane.harness.check import check, link, nmse
from bitlane.quants import FORMATS, Family

each_format = pytest.mark.parametrize(
    "format", [row for row in FORMATS.values() if row.family is not Family.FLOAT], ids=str
)


@each_format
def test_the_greatest_sums_do_not_overflow(cpu, format):
    """Blocks of one repeated byte have the extreme levels, and activations of +-1 are the extreme int8."""
    ordinary = random_weights(format.name, (1, format.block_weights))[0]
    with np.errstate(all="ignore"):
        spoiled = format.decode(np.where(np.eye(format.block_bytes), np.uint8(0xFF), ordinary))
        is_exponent = ~np.isfinite(spoiled).all(-1)
        blocks = np.where(is_exponent, ordinary, np.arange(256, dtype=np.uint8)[:, None])
        values = format.decode(blocks).astype(np.float64)
    finite = np.isfinite(values).all(-1)
    blocks, values = blocks[finite], values[finite]
    x = np.vstack([np.ones_like(values[0]), -np.ones_like(values[0]), np.sign(values)])
    weight = bl.QTensor.from_blocks(blocks, format.name, device=cpu.name)
    # Batches too small for the matrix unit, whose sums are floats.
    actual = np.vstack([bl.mul_mat(weight, batch) for batch in np.array_split(x.astype(np.float32), 10)])
    assert (np.abs(actual - x @ values.T) <= 1e-4 * np.abs(values).sum(-1) + 1e-30).all()
    # Uneven magnitudes come close to the limit that AVX2 sets on their sum. An overflow would be off by the whole.
    x = x * np.random.default_rng(0).uniform(0.1, 1, x.shape)
    actual = np.vstack([bl.mul_mat(weight, batch) for batch in np.array_split(x.astype(np.float32), 30)])
    assert (np.abs(actual - x @ values.T) <= 0.01 * np.abs(values).sum(-1) + 1e-30).all()


@pytest.mark.parametrize(
    ("kind", "tokens", "kernel"),
    [("IQ3_S", 1, "vector"), ("IQ3_S", 8, "batch"), ("IQ3_S", 30, "gemm"), ("BF16", 4, "batch"), ("BF16", 64, "gemm")],
)
def test_the_count_of_tokens_picks_the_regime(cpu, kind, tokens, kernel):
    assert check(cases.product(kind, 32, 256, tokens), cpu).kernels == (f"mul_mat_{kernel}",)


@pytest.mark.parametrize(
    "case",
    [
        *(cases.fused({"Q4_K": 300, "Q8_0": 7, "IQ2_XS": 90}, 1280, n, norm=1280) for n in (1, 7, 600)),
        cases.product("F16", 210, 1001, 600),
        cases.indexed("Q4_0", 5, 2, 100, 256, 300, "up"),
    ],
    ids=str,
)
def test_any_count_of_threads_gives_the_same_bits(cpu, case):
    def run(device):
        (node,) = Inputs(device, []).build(case)
        link([node], device).run()
        return np.concatenate([device.download(out) for out in node.outs], -1)

    assert check(case, cpu).status == "OK"
    np.testing.assert_array_equal(*(run(open_device(f"cpu@{cpu.isa}", threads)) for threads in (1, 5)))


@each_format
def test_one_token_has_the_same_bits_whichever_cache_the_weights_stream_through(format, monkeypatch):
    cpu, results = open_device("cpu"), []
    for has_deep_l1 in (False, True):
        monkeypatch.setattr(cpu, "has_deep_l1", has_deep_l1)
        (node,) = Inputs(cpu, []).build(cases.product(format.name, 70, 1024, 1))
        link([node], cpu).run()
        results.append(cpu.download(node.outs[0]))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("tokens", [1, 20])
@pytest.mark.parametrize("k", [0, 1, 1_100_000])
def test_float_rows_of_any_length(k, tokens):
    rng = np.random.default_rng(0)
    weight, x = (
        rng.standard_normal((3, k), np.float32),
        np.broadcast_to(rng.standard_normal(k, np.float32), (tokens, k)),
    )
    assert nmse(bl.mul_mat(weight, x), x @ weight.T) < 1e-8
