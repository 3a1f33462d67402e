"""Within a family, a row of a product has the same bits in any company and at any place."""

import numpy as np
import pytest

from bitlane import ops
from bitlane.backends import open_device
from bitlane.backends.gpu.sim import GpuSim
from bitlane.harness.case import random_weights
from bitlane.harness.check import link, nmse
from bitlane.quants import FLOAT_TYPES, FORMATS, weight_type
from bitlane.tensor import F32, Role

EXPERTS, USED = 3, 2
SPOILERS = np.float32([np.nan, np.inf, 1e30, 0])
SAMPLE_KINDS = ("Q4_0", "Q8_0", "Q4_K", "F16", "F32")

each_family = pytest.mark.parametrize("family", ops.Family, ids=lambda family: family.name)


def sizes(device, family):
    """The rows and k of the weights, and counts of tokens that reach the kernels, the largest first."""
    if isinstance(device, GpuSim):
        return 37, 768, (70, 1, 5, 12) if family is ops.Family.DECODE else (70, 5)
    replies = 130, 1, 2, 3, 6, 8, 12, 16, 24, 64
    return 2600, 2816, replies if family is ops.Family.DECODE else (2048, 16, 32, 64, 128, 320)


def require_repeats(device, kinds, family, *, fused=False, experts=False):
    (rows, k, (most, *counts)), rng = sizes(device, family), np.random.default_rng(0)
    drawn = [random_weights(kind, (EXPERTS, rows, k) if experts else (rows, k)) for kind in kinds]
    weights = tuple(
        device.load_weight(weight_type(kind), blocks) for kind, (blocks, _) in zip(kinds, drawn, strict=True)
    )
    whole_x, gate = rng.standard_normal((2, most, USED, k) if experts else (2, most, k), np.float32)
    residual, norm = rng.standard_normal((most, rows), np.float32), rng.uniform(0.5, 1.5, k).astype(np.float32)
    ids = rng.integers(EXPERTS, size=(most, USED), dtype=np.int32)

    def multiply(x, picks):
        outs = tuple(device.zeros((*x.shape[:-1], rows), F32, Role.PORT) for _ in kinds)
        fields = {"outs": outs, "weights": weights, "x": device.upload(x), "family": family}
        if fused:
            fields |= {"norm": device.upload(norm), "eps": 1e-6, "gate": device.upload(gate[picks])}
        if experts:
            node = ops.MulMatIndexed(ids=device.upload(ids[picks]), **fields)
        else:
            node = ops.MulMat(residual=device.upload(residual[picks]) if fused and len(kinds) == 1 else None, **fields)
        link([node], device).run()
        return np.concatenate([device.download(out) for out in outs], -1)

    whole = multiply(whole_x, np.arange(most))
    for count in counts:
        picks, spoiled = rng.integers(most, size=count), rng.permutation(count) > count * 0.7
        x = whole_x[picks]
        x[spoiled, ..., ::97] = rng.choice(SPOILERS, (spoiled.sum(), *[1] * (x.ndim - 1)))
        assert multiply(x, picks)[~spoiled].tobytes() == whole[picks[~spoiled]].tobytes(), f"{count} rows"

    x = whole_x[-9:]
    if fused:
        x = x / np.sqrt(np.square(x).mean(-1, keepdims=True)) * norm * gate[-9:] / (1 + np.exp(-gate[-9:]))
    matrix = np.concatenate([values for _, values in drawn], -2)
    if experts:
        expected = np.choose(ids[-9:, :, None], [x @ expert.T for expert in matrix])
    else:
        expected = x @ matrix.T + (residual[-9:] if fused and len(kinds) == 1 else 0)
    assert nmse(whole[-9:], expected) < 2e-4


@each_family
@pytest.mark.parametrize("kind", SAMPLE_KINDS)
def test_each_kind_of_kernel(gpu, kind, family):
    require_repeats(gpu, [kind], family, fused=True)


@pytest.mark.gpu
@each_family
@pytest.mark.parametrize("kind", [kind for kind in (*FORMATS, *FLOAT_TYPES) if kind not in SAMPLE_KINDS])
def test_every_other_type(kind, family):
    require_repeats(open_device("cuda"), [kind], family, fused=True)


@each_family
@pytest.mark.parametrize("kind", ["Q4_K", "F16"])
def test_experts(gpu, kind, family):
    require_repeats(gpu, [kind], family, fused=True, experts=True)


@each_family
def test_several_types_that_share_x(gpu, family):
    require_repeats(gpu, ["Q4_K", "IQ3_S", "Q4_K"], family)


@each_family
def test_the_plans_for_amd(family):
    require_repeats(open_device("gpu-sim@gfx1201"), ["Q4_K"], family, fused=True)
