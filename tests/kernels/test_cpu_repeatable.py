"""Within a family, a row of a product has the same bits in any company, at any place, on any count of threads."""

import numpy as np
import pytest

from bitlane import ops
from bitlane.backends import open_device
from bitlane.harness.case import random_weights
from bitlane.harness.check import link, nmse
from bitlane.quants import FLOAT_TYPES, FORMATS, weight_type
from bitlane.tensor import F32, Role

# Several slabs of k, and rows that end inside a tile.
ROWS, K, EXPERTS, USED = 37, 1280, 3, 2
# Each remainder of every kernel's width, and both sides of each crossover.
COUNTS = (1, 2, 3, 4, 5, 7, 8, 9, 12, 13, 17, 20, 21, 26, 47, 64, 65, 131)
MOST = 600
THREADS = (1, 2, 3, 8)
SPOILERS = np.float32([np.nan, np.inf, 1e30, 0])

each_family = pytest.mark.parametrize("family", ops.Family, ids=lambda family: family.name)
each_type = pytest.mark.parametrize("kind", [*FORMATS, *FLOAT_TYPES])

RNG = np.random.default_rng(0)
X, GATE = RNG.standard_normal((2, MOST, USED, K), np.float32)
RESIDUAL, NORM = RNG.standard_normal((MOST, ROWS), np.float32), RNG.uniform(0.5, 1.5, K).astype(np.float32)
IDS = RNG.integers(EXPERTS, size=(MOST, USED), dtype=np.int32)


def multiplier(kinds, family, *, fused=False, experts=False):
    """multiply(device, x, picks) gives the product of `x`, with those rows of the other operands."""
    loaded = {}

    def multiply(device, x, picks):
        if device.isa not in loaded:
            shape = (EXPERTS, ROWS, K) if experts else (ROWS, K)
            loaded[device.isa] = [device.load_weight(weight_type(k), random_weights(k, shape)[0]) for k in kinds]
        x, gate = (x, GATE[picks]) if experts else (x[:, 0], GATE[picks, 0])
        outs = tuple(device.zeros((*x.shape[:-1], ROWS), F32, Role.PORT) for _ in kinds)
        fields = {"outs": outs, "weights": tuple(loaded[device.isa]), "x": device.upload(x), "family": family}
        if fused:
            fields |= {"norm": device.upload(NORM), "eps": 1e-6, "gate": device.upload(gate)}
        if experts:
            node = ops.MulMatIndexed(ids=device.upload(IDS[picks]), **fields)
        else:
            node = ops.MulMat(residual=device.upload(RESIDUAL[picks]) if fused and len(kinds) == 1 else None, **fields)
        link([node], device).run()
        return np.concatenate([device.download(out) for out in outs], -1)

    return multiply


def repeated(multiply, cpu, counts):
    """The product of all rows, once smaller batches of them have given the same bits."""
    rng, whole = np.random.default_rng(1), multiply(cpu, X, np.arange(MOST))
    for turn, count in enumerate(counts):
        picks, spoiled = rng.integers(MOST, size=count), rng.permutation(count) > count * 0.7
        x = X[picks]
        x[spoiled, :, ::97] = rng.choice(SPOILERS, (spoiled.sum(), 1, 1))
        part = multiply(open_device(f"cpu@{cpu.isa}", THREADS[turn % len(THREADS)]), x, picks)
        assert part[~spoiled].tobytes() == whole[picks[~spoiled]].tobytes(), f"{count} rows"
    return whole


@each_family
@each_type
def test_every_type(cpu, kind, family):
    whole = repeated(multiplier([kind], family), cpu, COUNTS)
    assert nmse(whole, X[:, 0] @ random_weights(kind, (ROWS, K))[1].T) < 2e-4


@each_type
def test_experts_of_every_type(cpu, kind):
    repeated(multiplier([kind], ops.Family.DECODE, experts=True), cpu, (1, 2, 7, 20))


@each_family
@pytest.mark.parametrize("experts", [False, True])
@pytest.mark.parametrize("kinds", ["Q4_0", "Q4_K", "F16", "Q8_0+IQ3_S", "Q4_0+F8_E4M3", "F8_E4M3+Q6_K"])
def test_fused_products(cpu, kinds, experts, family):
    repeated(multiplier(kinds.split("+"), family, fused=True, experts=experts), cpu, (*COUNTS, 512))
