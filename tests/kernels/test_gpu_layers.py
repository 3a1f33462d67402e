"""What the shared cases leave out: the plans of other GPUs, split caches and replays."""

import numpy as np
import pytest

from bitlane import ops
from bitlane.backends import open_device
from bitlane.backends.gpu.device import SHARED_PER_BLOCK, named_target
from bitlane.backends.gpu.sim import GpuSim
from bitlane.graph import Placer, Plan
from bitlane.harness.case import Case, Inputs
from bitlane.harness.cases import layers
from bitlane.harness.cases.batches import Layout, one
from bitlane.harness.check import check, nmse
from bitlane.ops.batch import PAGE
from bitlane.tensor import F16, F32, Tensor

H100_MULTIPROCESSORS = 132


def simulated(target):
    """With as many multiprocessors as a real card, so that plans split as they do there."""
    return GpuSim(f"gpu-sim@{target}", named_target(target, H100_MULTIPROCESSORS))


def passes(case, device, disabled=()):
    outcome = check(case, device, {"densify", *disabled})
    assert outcome.status == "OK", outcome
    return outcome.kernels


AWKWARD = [
    layers.rms_norm(3, 3, 101),
    layers.rope(one(5, 1_000_000), 3, 100, 38, adjacent=False),
    *(layers.attention(one(n, 290), 10, 2, 96, gate=True) for n in (3, 20)),
    layers.attention(one(70, 100), 1, 1, 192),
    *(layers.conv_update(one(n), 131, "lfm2") for n in (3, 16, 17)),
    *(layers.delta_rule(one(n), 1, 5, 32) for n in (3, 8, 32, 33)),
    *(layers.selective_scan(one(n), 20) for n in (3, 4, 32, 33)),
    layers.selective_scan(one(40), 12, 8),
    layers.selective_scan(one(40), 7, 64),
    layers.route(3, 256, 32),
    layers.mix_experts(3, 2, 301, residual=True),
    layers.sample(3, 270_000),
]


@pytest.mark.parametrize("case", AWKWARD, ids=str)
def test_awkward_sizes_need_no_dense_copy(case, gpu):
    passes(case, gpu)


@pytest.mark.parametrize("kernel", ["mat_vec", "add_low_rank"])
def test_one_tokens_convolution_shares_the_launch_that_makes_its_inputs(gpu, kernel):
    def build(on):
        widths, layout = (1750, 16), one(1, 5)
        outs = tuple(Tensor.empty((1, width)) for width in widths)
        if kernel == "mat_vec":
            weights = on.weight("Q4_0", widths[0], 576), on.weight("Q8_0", widths[1], 576)
            source = ops.MulMat(outs=outs, weights=weights, x=on.normal(1, 576, scale=0.1))
        else:
            bases, xs = tuple(on.normal(1, width) for width in widths), (on.normal(1, 16), on.normal(1, 16))
            source = ops.AddLowRank(outs, bases, xs, tuple(on.uniform(-1, 1, 16, width) for width in widths))
        x, states = outs[0][:, 20:1720], layout.states(on, 1700, 3)
        weights = {"taps": on.uniform(-1, 1, 1700, 4), "bias": on.uniform(-1, 1, 1700), "silu": True}
        conv = ops.ConvUpdate(out=Tensor.empty(x.shape), states=states, batch=layout.batch(on), x=x, **weights)
        ops.emit(ops.ConvChain(source, conv))

    case = Case("conv_chain", kernel, build, 2e-4 if kernel == "mat_vec" else layers.FLOAT32_BOUND)
    assert passes(case, gpu) == (kernel,)
    assert len(Plan(Inputs(gpu, []).build(case), Placer([gpu])).steps_on(gpu)) == 1


@pytest.mark.parametrize("lengths", [(17,), (1, 9, 2), (1,) * 7])
def test_replies_of_any_lengths_in_a_program_with_a_span_for_each_row(gpu, lengths):
    class Roomy(Layout):
        def batch(self, on):
            shape = self.rows, self.rows, self.family
            words = ops.Batch(Tensor.empty((0,)), *shape).encode([0] * sum(lengths), self.spans)
            return ops.Batch(on.array(np.array(words, np.int32)), *shape)

    layout = Roomy(ops.Family.DECODE, tuple((5, length) for length in lengths), padding=2)
    passes(layers.conv_update(layout, 136, "mamba"), gpu)
    passes(layers.delta_rule(layout, 2, 2 if isinstance(gpu, GpuSim) else 16, 128), gpu)


def test_the_recurrent_delta_rule_takes_a_prompt_too(gpu):
    assert passes(layers.delta_rule(one(40), 1, 2, 32), gpu, {"delta_rule_chunked"}) == ("delta_rule_recurrent",)


@pytest.mark.parametrize(
    "case",
    [
        *(layers.attention(one(n, 150), 6, 1, 256, gate=True) for n in (1, 13)),
        layers.delta_rule(one(75), 1, 2, 128),
        layers.delta_rule(Layout(ops.Family.DECODE, ((5, 11),)), 1, 1, 256),
    ],
    ids=str,
)
def test_plans_for_64_kilobytes_of_shared_memory(case):
    passes(case, simulated("sm_75"))


@pytest.mark.parametrize("tokens", [1, 24])
def test_one_attention_program_serves_every_depth_and_repeats_itself(tokens, gpu, attention_at_depth):
    device = simulated("sm_90") if isinstance(gpu, GpuSim) else gpu
    actual, expected = attention_at_depth(device, tokens=tokens, heads=6, size=256, capacity=2048)
    for depth in (2047, 0, 63, 64, 127, 128, 250) if tokens == 1 else (1984, 0, 64, 130):
        assert nmse(actual(depth), expected(depth)) < layers.HALF_BOUND, depth
    assert actual(320).tobytes() == actual(320).tobytes()


class Shapes(Inputs):
    """Operands with no memory, for plans that never run."""

    def normal(self, *shape, dtype=F32, **_):
        return Tensor.empty(shape, dtype)


class Bare(Layout):
    def cache(self, on, heads, size, *_, **__):
        return on.normal(self.pages, heads, PAGE, size, dtype=F16)


def plan_of(case, device):
    with ops.trace() as nodes:
        case.build(Shapes(device, []))
    return Plan(nodes, Placer([device], {"densify"}))


@pytest.mark.parametrize("tokens", [1, 64, 2048])
def test_attention_takes_no_more_scratch_as_the_context_grows(tokens):
    def scratch(depth):
        plan = plan_of(layers.attention(Bare(one(tokens).family, ((depth, tokens),)), 16, 4, 256), simulated("sm_90"))
        (placed,) = plan.placed
        operands = {operand.buffer for _, operand in placed.node.operands()}
        touched = {buffer for step in plan.steps[placed] for buffer in step.buffers()}
        return sum(buffer.nbytes for buffer in touched - operands)

    assert scratch(2**20) == scratch(2**14) < 10e6 + tokens * 70e3


@pytest.mark.parametrize(
    ("case", "reason"),
    [
        (layers.attention(one(1), 2, 1, 40), "multiple of 16"),
        (layers.attention(one(1), 2, 1, 528), "up to 512"),
        (layers.delta_rule(one(9), 1, 1, 48), "multiple of 32"),
        (layers.selective_scan(one(1), 8, 10), "multiple of 4"),
        (layers.causal_conv(one(2), 8, 17, bias=False, silu=False), "width"),
        (layers.route(1, 64, 33), "more than 32"),
    ],
    ids=str,
)
def test_a_gate_says_why_it_refuses(case, reason):
    outcome = check(case, open_device("gpu-sim"))
    assert outcome.status == "not supported" and reason in outcome.detail


def launches(cases, arch):
    plans = [plan_of(case, simulated(f"sm_{arch}")) for case in cases]
    return [step for plan in plans for steps in plan.steps.values() for step in steps]


@pytest.mark.parametrize("arch", SHARED_PER_BLOCK)
def test_real_head_sizes_fit_in_shared_memory(arch):
    cases = [layers.attention(one(n), 8, 2, size) for n in (1, 64) for size in (64, 80, 96, 128, 256)]
    steps = launches([*cases, layers.delta_rule(one(64), 16, 48, 128)], arch)
    assert max(step.shared for step in steps) <= SHARED_PER_BLOCK[arch]
