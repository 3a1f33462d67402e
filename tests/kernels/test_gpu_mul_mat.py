"""What the op cases leave out: the choice of regime, the plans of other GPUs, chunks and panels."""

import itertools
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest

from bitlane import ops
from bitlane.backends.gpu.device import SHARED_PER_BLOCK, Launch, named_target
from bitlane.backends.gpu.mul_mat import blas, mat_mat, tiles
from bitlane.backends.gpu.sim import GpuSim
from bitlane.graph import Placer, Plan, fuse
from bitlane.harness.case import Case, Inputs, random_weights
from bitlane.harness.cases import weights as cases
from bitlane.harness.check import check, link
from bitlane.quants import FORMATS, Packed, weight_type
from bitlane.tensor import BF16, F16, Buffer, Role, Tensor

H100_MULTIPROCESSORS = 132
BUT_BLAS = ("mat_vec", "mat_batch", "mat_mat", "float_batch", "dense_mat_vec", "short_mat_mat")


def simulated(arch):
    """With as many multiprocessors as a real card, so that plans split as they do there."""
    return GpuSim("gpu-sim", named_target(f"sm_{arch}", H100_MULTIPROCESSORS))


def planned(device, kind, rows, k, tokens, experts=0, family=None):
    """The plan for weights that have no memory."""
    buffer, shape = Buffer(0, Role.WEIGHT, device.name), (experts, rows, k)[not experts :]
    weight = Packed(buffer, FORMATS[kind], shape) if kind in FORMATS else Tensor.dense(buffer, shape, weight_type(kind))
    with ops.trace() as nodes:
        if experts:
            ops.mul_mat_indexed(weight, Tensor.empty((tokens, k)), Tensor.empty((tokens, 8), np.dtype(np.int32)))
        else:
            ops.mul_mat(weight, Tensor.empty((tokens, k)))
    nodes[-1].family = family
    return Plan(nodes, Placer([device]))


def launches(plan):
    return [step for steps in plan.steps.values() for step in steps if isinstance(step, Launch)]


def passes(case, device, disabled=()):
    outcome = check(case, device, disabled)
    assert outcome.status == "OK", outcome


@pytest.mark.parametrize(
    ("kind", "tokens", "experts", "kernel"),
    [
        ("IQ3_S", 1, 0, "mat_vec"),
        ("IQ3_S", 8, 0, "mat_vec"),
        ("IQ3_S", 9, 0, "mat_batch"),
        ("IQ3_S", 512, 0, "mat_mat"),
        ("Q4_K", 1, 256, "mat_vec"),
        ("Q4_K", 2040, 256, "mat_mat"),
        ("F16", 1, 0, "dense_mat_vec"),
        ("F16", 8, 0, "blas"),
    ],
)
def test_the_count_of_tokens_picks_the_regime(kind, tokens, experts, kernel):
    (placed,) = planned(simulated(90), kind, 4096, 14336, tokens, experts).placed
    assert placed.kernel.name == kernel


@pytest.mark.parametrize("arch", SHARED_PER_BLOCK)
def test_plans_fit_shared_memory(arch):
    device = simulated(arch)
    shapes = (248_320, 5120, 1), (5120, 17408, 1), (5120, 17408, 8), (512, 2048, 64), (512, 2048, 2048, 256)
    for kind, shape, family in itertools.product(cases.TYPES, shapes, ops.Family):
        plan = planned(device, kind, *shape, family=family)
        assert max(step.shared for step in launches(plan)) <= SHARED_PER_BLOCK[arch]


@pytest.mark.parametrize("kind", ["IQ3_S", "Q8_0"])
def test_all_counts_of_tokens_share_a_few_instances(kind):
    device, counts = simulated(90), (*range(1, 70), *range(70, 4096, 61))
    assert len({step.kernel for n in counts for step in launches(planned(device, kind, 4096, 4096, n))}) <= 20


@pytest.mark.parametrize("tokens", [1, 2, 8])
def test_rows_of_any_length_share_a_few_instances(tokens):
    device, lengths = simulated(90), range(256, 16384, 256)
    kernels = {step.kernel for k in lengths for step in launches(planned(device, "Q4_0", 4096, k, tokens))}
    assert len(kernels) <= 4


@pytest.mark.parametrize("kind", ["Q4_0", "IQ3_XXS"])
@pytest.mark.parametrize(
    ("k", "tokens", "gate"),
    [(5120, 1, False), (8448, 1, False), (20224, 1, False), (8448, 1, True), (8448, 3, False), (8448, 5, True)],
)
def test_each_way_to_wait_for_a_long_x(gpu, kind, k, tokens, gate):
    """On gpu-sim these rows take every warp around its ring."""
    passes(cases.fused({kind: 100}, k, tokens, norm=k, gate=gate, residual=True), gpu)


@pytest.mark.parametrize(
    "case",
    [
        *(cases.awkward("Q4_K", 70, spoil) for spoil in cases.SPOILERS),
        *(cases.awkward("F16", 70, spoil) for spoil in cases.SPOILERS),
        *(cases.product(kind, 48, 512, 9, dtype) for kind in ("Q4_K", "F32", "BF16") for dtype in (F16, BF16)),
        *(cases.fused({kind: 75}, 512, 9, norm=128, gate=True, residual=True) for kind in ("Q4_K", "F16")),
        cases.fused({"F16": 96, "F32": 6, "BF16": 1}, 90, 9, norm=90),
        cases.of_view("BF16", 184, 92, 9, 265),
    ],
    ids=str,
)
def test_blas(case, gpu):
    passes(case, gpu, BUT_BLAS)


@pytest.mark.parametrize(
    "case",
    [*(cases.product("Q4_K", 83, 1792, n) for n in (1, 70)), cases.awkward("Q4_K", 5, cases.SPOILERS[1])],
    ids=str,
)
def test_the_plans_of_the_oldest_gpu(case):
    passes(case, simulated(75))
    passes(case, simulated(75), BUT_BLAS)


@pytest.mark.parametrize(
    "case",
    [
        *(cases.product("BF16", m, k, n) for m, k, n in ((1, 1, 70), (67, 128, 9), (130, 17, 65))),
        cases.product("BF16", 40, 92, 70, F16),
        cases.of_view("BF16", 184, 90, 70, 265),
        cases.fused({"BF16": 75}, 92, 70, residual=True),
        cases.fused({"BF16": 75, "BF16 ": 3}, 92, 70),
    ],
    ids=str,
)
def test_short_rows_take_one_launch(case, gpu):
    outcome = check(case, gpu, ["dense_mat_vec"])
    assert (outcome.status, outcome.kernels) == ("OK", ("short_mat_mat" if gpu.target.has_bf16 else "blas",))


def test_large_weights_go_in_panels(gpu, monkeypatch):
    monkeypatch.setattr(blas, "PANEL_BYTES", 1 << 17)
    passes(cases.product("Q4_K", 777, 256, 3), gpu, BUT_BLAS)


def test_large_weights_are_packed_in_chunks(gpu, monkeypatch):
    monkeypatch.setattr(tiles, "STAGING_BYTES", 3000)
    blocks, _ = random_weights("Q4_K", (3, 21, 512))
    np.testing.assert_array_equal(gpu.unpack(gpu.pack(FORMATS["Q4_K"], blocks)), blocks)


def test_threads_that_share_a_packer_keep_their_weights_apart(gpu):
    stored = [random_weights("Q4_K", (rows, 512))[0] for rows in (9, 40, 3, 90, 17, 64, 1, 33) * 2]
    with ThreadPoolExecutor(3) as pool:
        packed = list(pool.map(partial(gpu.packer(), FORMATS["Q4_K"]), stored))
    for weight, blocks in zip(packed, stored, strict=True):
        np.testing.assert_array_equal(gpu.unpack(weight), blocks)


@pytest.mark.parametrize("tokens", [1, 5, 70])
@pytest.mark.parametrize("scale", [2.0**-10, 2.0**10])
def test_small_and_large_weights_keep_their_accuracy(gpu, tokens, scale):
    blocks = random_weights("Q4_0", (40, 512))[0].copy()
    blocks.view(np.float16)[:, ::9] *= scale

    def build(on):
        ops.mul_mat(on.device.load_weight(FORMATS["Q4_0"], blocks), on.normal(tokens, 512))

    passes(Case("mul_mat", "scaled", build, cases.BOUND), gpu)


@pytest.mark.parametrize(
    "case",
    [
        *(cases.fused({"Q4_K": 300, "Q4_0": 7, "IQ3_S": 90}, 5120, n, norm=5120) for n in (1, 5, 70)),
        cases.indexed("Q4_K", 6, 3, 40, 768, 70, "up"),
    ],
    ids=str,
)
def test_every_run_gives_the_same_bits(case, gpu):
    (node,) = Inputs(gpu, []).build(case)
    program, results = link([node], gpu), []
    for _ in range(2):
        program.run()
        results.append(np.concatenate([gpu.download(out) for out in node.outs], -1))
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize("k", [768, 9216, 24576])
@pytest.mark.parametrize("writes", [1, 2])
def test_ids_may_come_from_the_previous_kernel(gpu, k, writes):
    """If an earlier kernel wrote them too, mat_vec starts on those that it finds before the last is done."""

    def build(on):
        ids = on.array(np.zeros((1, 3), np.int32))
        for first in range(writes):
            ops.copy(on.array(np.int32([[4, 2, 1, 5, 3, 0]]))[:, first::2], ids)
        ops.mul_mat_indexed(on.weight("Q4_K", 6, 40, k), on.normal(1, 3, k), ids)

    passes(Case("mul_mat_indexed", "fresh ids", build, cases.BOUND), gpu)


@pytest.mark.parametrize(
    ("tokens", "routed", "shared", "hidden", "shared_hidden"),
    [
        (1, "Q4_K", "Q4_K", 256, 256),
        (1, "IQ3_S", "Q8_0", 256, 32),
        (1, "Q4_0", "IQ2_XS", 96, 5376),
        (3, "Q4_K", "Q6_K", 256, 256),
        (8, "Q8_0", "Q4_0", 64, 128),
    ],
)
def test_a_shared_expert_rides_with_the_chosen_ones(gpu, tokens, routed, shared, hidden, shared_hidden):
    device = GpuSim("gpu-sim", named_target("sm_90", 27)) if isinstance(gpu, GpuSim) else gpu
    on = Inputs(device, [])
    x, out = on.normal(tokens, 256), on.normal(tokens, 44)
    ids = on.array(np.int32([4, 0, 2] + np.arange(tokens)[:, None]) % 5)

    def feed_forward(product, kind, rows, *experts):
        gate, up = (product(on.weight(kind, *experts, rows, 256), x) for _ in range(2))
        return product(on.weight(kind, *experts, 44, rows), ops.silu_mul(gate, up))

    def result(nodes):
        link(nodes, device).run()
        return device.download(out)

    with ops.trace() as nodes:
        common = feed_forward(ops.mul_mat, shared, shared_hidden)
        chosen = feed_forward(lambda weight, x: ops.mul_mat_indexed(weight, x, ids), routed, hidden, 5)
        ops.copy(ops.mix_experts(chosen, on.uniform(0, 1, tokens, 3), common), out)
    together = fuse(nodes, Placer([device]))
    apart = [part for node in together for part in getattr(node, "parts", [node])]
    assert [node.NAME for node in together] == ["routed_and_shared", "routed_and_shared", "mix_experts", "copy"]
    first = result(together)
    assert np.isfinite(first).all() and first.any()
    np.testing.assert_array_equal(first, result(apart))


@pytest.mark.parametrize("k", [(most - 1) * tiles.TILE_WIDTH for most, _ in mat_mat.NARROW_SHARES])
def test_each_way_to_narrow_a_long_x(gpu, k):
    passes(cases.fused({"Q4_0": 20}, k, 3, norm=k, gate=True), gpu, ["mat_vec", "mat_batch"])
