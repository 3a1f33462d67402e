"""Fetching ahead changes no result, so only these show what a launch fetches."""

import math

import pytest

from bitlane import ops
from bitlane.backends.gpu.device import WARP, named_target
from bitlane.backends.gpu.lookahead import NOTHING, Streaming, with_lookahead
from bitlane.backends.gpu.sim import GpuSim
from bitlane.graph import Placer, Plan
from bitlane.quants import FORMATS, Packed
from bitlane.tensor import Buffer, Role, Tensor

GPU = GpuSim("gpu-sim", named_target("sm_90", 132))
WIDTH, EXPERTS = 2048, 64


def weight(*shape):
    return Packed(Buffer(0, Role.WEIGHT, GPU.name), FORMATS["Q4_K"], shape)


def products(nodes):
    steps = with_lookahead(Plan(nodes, Placer([GPU])).steps_on(GPU))
    return [step for step in steps if isinstance(step, Streaming)]


def mixture(*, shared, used=8, hidden=768):
    x = Tensor.empty((1, WIDTH))
    with ops.trace() as nodes:
        ids, _ = ops.route(Tensor.empty((1, EXPERTS)), used)
        if shared:
            ops.mul_mat(weight(WIDTH, hidden), ops.mul_mat(weight(hidden, WIDTH), x))
        ops.mul_mat_indexed(
            weight(EXPERTS, WIDTH, hidden), ops.mul_mat_indexed(weight(EXPERTS, hidden, WIDTH), x, ids), ids
        )
    return products(nodes)


def test_experts_are_not_guessed_while_they_are_being_chosen():
    assert [step.arguments[1] for step in mixture(shared=False)] == [False, True]
    assert all(step.arguments[1] for step in mixture(shared=True))


def test_a_shared_expert_in_launches_of_its_own_fetches_for_the_chosen_ones():
    shared_up, shared_down, up, down = mixture(shared=True)
    assert shared_up.arguments[-1][0] is shared_down.weight
    assert shared_down.arguments[-1][0] is up.weight
    assert up.arguments[-1] == down.arguments[-1] == NOTHING


@pytest.mark.parametrize(("between", "fetches"), [(0, True), (1, True), (2, False)])
def test_a_product_looks_past_one_other_launch(between, fetches):
    with ops.trace() as nodes:
        x = ops.mul_mat(weight(WIDTH, WIDTH), Tensor.empty((1, WIDTH)))
        for _ in range(between):
            x = ops.add(x, x)
        ops.mul_mat(weight(WIDTH, WIDTH), x)
    first, second = products(nodes)
    assert (first.arguments[-1][0] is second.weight) == fetches


@pytest.mark.parametrize("used", [1, 6, 8])
@pytest.mark.parametrize("hidden", [256, 1792, 14336])
def test_no_warp_fetches_past_its_matrix(used, hidden):
    for step in mixture(shared=True, used=used, hidden=hidden)[:2]:
        _, _, chosen, matrix_bytes, share, nbytes = step.arguments[-1]
        last_warp = math.prod((*step.grid, *step.block)) // WARP - 1
        assert last_warp // chosen * share + nbytes <= matrix_bytes
