"""Cases for the ops that read weights."""

from collections.abc import Callable, Iterator

import numpy as np

from bitlane import ops
from bitlane.harness.case import Case, Inputs
from bitlane.ops.curve import Curve
from bitlane.quants import FLOAT_TYPES, FORMATS, STORED_TYPES
from bitlane.tensor import BF16, F16, F32, Array, DType, Tensor

TYPES = [*FORMATS, *FLOAT_TYPES]
# One of each kind of block, and a float type.
SAMPLE_TYPES = ["Q4_0", "Q4_K", "IQ3_S", "F16"]
REGIMES = (1, 5, 70)
BOUND, OUTLIER_BOUND = 2e-4, 3e-3


def _block(kind: str) -> int:
    return max(STORED_TYPES[kind].block_weights, 31)


def product(kind: str, m: int, k: int, n: int, dtype: DType = F32) -> Case:
    name = f"{kind} m={m} k={k} n={n}" + ("" if dtype == F32 else f" {dtype}")
    return Case("mul_mat", name, lambda on: ops.mul_mat(on.weight(kind, m, k), on.normal(n, k, dtype=dtype)), BOUND)


def of_view(kind: str, m: int, k: int, n: int, stride: int) -> Case:
    def build(on: Inputs) -> None:
        ops.mul_mat(on.weight(kind, m, k), on.normal(n, stride)[:, :k] if stride else on.normal(k, n).T)

    return Case("mul_mat", f"{kind} m={m} k={k} n={n} {f'stride={stride}' if stride else 'transposed'}", build, BOUND)


def _outliers(x: Array) -> None:
    x[:, 7::1000] *= 100


def _huge(x: Array) -> None:
    x *= 1e5


def _tiny(x: Array) -> None:
    x *= 1e-12


def _large_sums(x: Array) -> None:
    x[...] = np.abs(x) * 5000


def _zero_blocks(x: Array) -> None:
    x[:, :256] = 0
    x[1:2] = 0


def _nan(x: Array) -> None:
    x[len(x) // 2, 300] = np.nan


SPOILERS = (_outliers, _huge, _tiny, _large_sums, _zero_blocks, _nan)


def awkward(kind: str, n: int, spoil: Callable[[Array], None]) -> Case:
    def draw(rng: np.random.Generator) -> Array:
        x = rng.standard_normal((n, 2048), np.float32)
        spoil(x)
        return x

    def build(on: Inputs) -> None:
        ops.mul_mat(on.weight(kind, 40, 2048), on.random(draw))

    return Case("mul_mat", f"{kind} n={n} {spoil.__name__[1:]}", build, OUTLIER_BOUND if spoil is _outliers else BOUND)


def fused(
    rows: dict[str, int],
    k: int,
    n: int,
    *,
    norm: int = 0,
    gate: bool = False,
    residual: bool = False,
    curve: Curve = Curve.SILU,
) -> Case:
    """`rows` gives each weight's type and row count; pad a type with spaces to use it twice."""

    def build(on: Inputs) -> None:
        weights = tuple(on.weight(kind.strip(), m, k) for kind, m in rows.items())
        outs = tuple(Tensor.empty((n, m)) for m in rows.values())
        node = ops.MulMat(outs=outs, weights=weights, x=on.normal(n, k), eps=1e-6, curve=curve)
        node.norm = on.uniform(0.5, 1.5, norm) if norm else None
        node.gate = on.normal(n, 2 * k)[:, k:] if gate else None
        node.residual = on.normal(*outs[0].shape, scale=k**0.5 / 4) if residual else None
        ops.emit(node)

    weights = "+".join(f"{kind.strip()}:{m}" for kind, m in rows.items())
    extras = f" norm={norm}" * bool(norm) + " gate" * gate + " residual" * residual + f" {curve.name}" * bool(curve)
    return Case("mul_mat", f"fused {weights} k={k} n={n}{extras}", build, BOUND)


def indexed(kind: str, experts: int, used: int, m: int, k: int, n: int, part: str = "plain") -> Case:
    """`part` is plain, up (two weights and a norm) or down (a gate, and an x for each expert)."""

    def choose(rng: np.random.Generator) -> Array:  # the last expert gets no token
        return np.argsort(rng.random((n, experts - 1)))[:, :used].astype(np.int32)

    def build(on: Inputs) -> None:
        weights = tuple(on.weight(kind, experts, m, k) for _ in range(1 + (part == "up")))
        x = on.normal(n, used if part == "down" else 1, k)
        outs = tuple(Tensor.empty((n, used, m)) for _ in weights)
        node = ops.MulMatIndexed(outs=outs, weights=weights, x=x, ids=on.random(choose), eps=1e-6)
        node.norm = on.uniform(0.5, 1.5, k) if part == "up" else None
        node.gate = on.normal(*x.shape) if part == "down" else None
        ops.emit(node)

    return Case("mul_mat_indexed", f"{kind} {used} of {experts} m={m} k={k} n={n} {part}", build, BOUND)


def bad_ids(kind: str, n: int) -> Case:
    def build(on: Inputs) -> None:
        ids = np.resize(np.array([2, -1, 0, 3, 1, 1, 2**30], np.int32), (n, 2))
        ops.mul_mat_indexed(on.weight(kind, 3, 20, 256), on.normal(n, 256), on.array(ids))

    return Case("mul_mat_indexed", f"{kind} n={n} ids repeated and out of range", build, BOUND)


def lookup(kind: str) -> Case:
    def build(on: Inputs) -> None:
        ops.get_rows(on.weight(kind, 37, 3 * _block(kind)), on.array(np.array([36, 0, 17, 17, 37, -1, 8], np.int32)))

    return Case("get_rows", kind, build, 1e-30)  # exact, but for the signs of zeros


def decoded(kind: str, *shape: int, dtype: DType = F32) -> Case:
    def build(on: Inputs) -> None:
        ops.emit(ops.Dequantize(Tensor.empty(shape, dtype), on.weight(kind, *shape)))  # type: ignore[arg-type]

    return Case("dequantize", f"{kind} {shape} {dtype}", build, 1e-30 if dtype == F32 else 1e-5)


def _tests() -> Iterator[Case]:
    for kind in TYPES:
        yield from (product(kind, 83, 7 * _block(kind), n) for n in REGIMES)
        yield lookup(kind)
    for kind in (name for name, format in FORMATS.items() if 1 < format.block_weights <= 64):
        yield from (product(kind, 83, 576, n) for n in REGIMES)  # a GPU cuts the last tile of these rows short
    yield from (indexed("MXFP4", 6, 3, 300, 320, n, "down") for n in REGIMES)
    yield from (decoded(kind, 37, 3 * _block(kind)) for kind in FORMATS)
    yield decoded("F8_E4M3", 3, 5, 100, dtype=BF16)
    yield from (decoded("Q4_K", 3, 20, 256, dtype=dtype) for dtype in (F32, F16, BF16))
    for kind in SAMPLE_TYPES:
        yield from (product(kind, 150, 512, n) for n in (2, 3, 8, 9, 16, 17, 33, 64, 65, 260))
        for n in REGIMES:
            few = 1 if n > 1 else 5  # a lone result may cancel to nothing, and then has no relative error to speak of
            yield from (product(kind, m, blocks * _block(kind), n) for m, blocks in ((few, 41), (517, 1)))
            yield from (awkward(kind, n, spoil) for spoil in SPOILERS)
            yield indexed(kind, 6, 2, 40, 256, n)
    for n in REGIMES:
        for kind in ("Q4_K", "F16"):
            yield from (product(kind, 48, 512, n, dtype) for dtype in (F16, BF16))
            yield from (of_view(kind, 48, 256, n, stride) for stride in (264, 257, 0))
            yield fused({kind: 72}, 512, n, gate=True, residual=True)
            yield fused({kind: 72}, 512, n, gate=True, curve=Curve(1 + n % 3))
            yield fused({kind: 72}, 512, n, norm=128, gate=True, residual=True)
            yield from (indexed(kind, 6, 3, 40, 768, n, part) for part in ("up", "down"))
            yield bad_ids(kind, n)
        yield fused({"IQ3_S": 96, "Q4_K": 40, "Q4_0": 4, "Q4_0 ": 4}, 512, n, norm=512)
        yield fused({"F16": 96, "F32": 6, "F32 ": 1}, 96, n, norm=96)
        yield product("Q4_0", 24, 70_016, n)
        yield fused({"F8_E4M3": 75, "F8_E4M3 ": 9}, 2560, n, norm=2560)
        yield fused({"F8_E4M3": 75, "Q8_0": 9}, 512, n, norm=512)
        yield indexed("F8_E4M3", 6, 3, 21, 200, n, "down")
    yield from (
        of_view("BF16", 184, k, n, stride)
        for k, stride in ((92, 264), (90, 124), (232, 265), (92, 0))
        for n in (8, 130)
    )
    yield indexed("Q4_0", 256, 8, 16, 32, 2040)
    yield fused({"Q4_0": 80_003}, 256, 1, residual=True)  # more rows than a GPU has threads for them
    yield fused({"Q4_K": 96, "Q6_K": 40, "Q8_0": 16, "Q8_0 ": 3}, 512, 1, norm=512)


def _benchmarks() -> Iterator[Case]:
    for kind in TYPES:
        yield from (product(kind, 4096, 14336, n) for n in (1, 2, 3, 4, 5, 8, 16, 32, 64, 128, 512))
    # Qwen3.5's 4B and 27B feed-forward layers, Mamba 2.8B's projections, and SmolLM2's.
    shapes = ((9216, 2560), (2560, 9216), (17408, 5120), (5120, 17408), (10240, 2560), (192, 5120))
    for kind in ("IQ3_S", "Q4_0", "Q4_K"):
        yield from (product(kind, m, k, n) for m, k in shapes for n in (1, 8, 512))
    yield from (product("Q8_0", m, k, n) for m, k in ((1536, 576), (576, 1536)) for n in (1, 8, 512))
    for n in (1, 2048):
        yield fused({"IQ3_S": 10240, "IQ3_S ": 6144, "Q8_0": 48, "Q8_0 ": 48}, 5120, n, norm=5120)
        yield fused({"IQ3_S": 5120}, 6144, n, norm=128, gate=True, residual=True)
        yield fused({"IQ3_S": 17408, "IQ3_S ": 17408}, 5120, n, norm=5120)
        yield fused({"IQ3_S": 5120}, 17408, n, gate=True, residual=True)
    for n in (1, 512, 2048):
        yield indexed("Q4_K", 256, 8, 512, 2048, n, "up")
        yield indexed("Q4_K", 256, 8, 2048, 512, n, "down")
    yield from (of_view("BF16", 2944, 92, n, stride) for n in (8, 512) for stride in (264, 124))
    yield of_view("BF16", 3712, 232, 512, 264)


TESTS, BENCHMARKS = list(_tests()), list(_benchmarks())
