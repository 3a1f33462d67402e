"""Cases for the ops between a model's projections, with the views that models pass them."""

from collections.abc import Callable, Iterator

import numpy as np

from bitlane import ops
from bitlane.harness.case import Case, Inputs
from bitlane.ops.attention import CACHE_TILE
from bitlane.tensor import F16, I32, Array, Role, Tensor, round_up

# Kernels may multiply in 16 bits on tensor cores, and round to a 16-bit cache a last place apart.
FLOAT32_BOUND, HALF_BOUND = 1e-10, 2e-6


def _position(on: Inputs, position: int) -> Tensor:
    return on.array(np.array([position], np.int32))


def _frequencies(on: Inputs, pairs: int) -> Tensor:
    return on.array((1e6 ** -(np.arange(pairs) / pairs)).astype(np.float32), Role.WEIGHT)


def _cache(on: Inputs, heads: int, length: int, size: int) -> Tensor:
    return on.normal(heads, round_up(length, CACHE_TILE), size, dtype=F16, role=Role.STATE)


def _heads(on: Inputs, n: int, heads: int, size: int) -> Tensor:
    """Every other head, as a query lies beside its gate."""
    return on.normal(n, heads, 2 * size)[..., :size]


def rms_norm(*shape: int) -> Case:
    def build(on: Inputs) -> None:
        x = on.normal(*shape) if len(shape) == 2 else _heads(on, *shape)
        ops.rms_norm(x, on.uniform(0.5, 1.5, shape[-1]), 1e-6)

    return Case("rms_norm", str(shape), build, FLOAT32_BOUND)


def elementwise(op: Callable[[Tensor, Tensor], Tensor], n: int, width: int, *, broadcast: bool = False) -> Case:
    def build(on: Inputs) -> None:
        op(
            on.normal(n, 3 * width, scale=30)[:, width:-width],
            on.normal(width) if broadcast else on.normal(n, width),
        )

    return Case(op.__name__, f"({n}, {width})" + " broadcast" * broadcast, build, FLOAT32_BOUND)


def rope(n: int, heads: int, size: int, turned: int, position: int, *, adjacent: bool) -> Case:
    def build(on: Inputs) -> None:
        ops.rope(
            _heads(on, n, heads, size),
            _frequencies(on, turned // 2),
            _position(on, position),
            adjacent=adjacent,
        )

    name = f"n={n} heads={heads} {turned} of {size} at {position}" + " adjacent" * adjacent
    return Case("rope", name, build, FLOAT32_BOUND)


def store_cache(n: int, heads: int, size: int, position: int) -> Case:
    def build(on: Inputs) -> None:
        ops.store_cache(_cache(on, heads, position + n, size), _heads(on, n, heads, size), _position(on, position))

    return Case("store_cache", f"n={n} heads={heads} size={size} at {position}", build)


def prepare_attention(n: int, heads: int, key_heads: int, size: int, turned: int, *, llama: bool) -> Case:
    def build(on: Inputs) -> None:
        keys, values = (_cache(on, key_heads, 100 + n, size) for _ in range(2))
        q, k, v = _heads(on, n, heads, size), on.normal(n, key_heads, size), on.normal(n, key_heads, size)
        frequencies, position = _frequencies(on, turned // 2), _position(on, 100)
        node = ops.PrepareAttention(
            Tensor.empty(q.shape), keys, values, q, k, v, frequencies, position, llama, eps=1e-6
        )
        if not llama:
            node.q_norm, node.k_norm = on.uniform(0.5, 1.5, size), on.uniform(0.5, 1.5, size)
        ops.emit(node)

    name = f"n={n} heads={heads}/{key_heads} {turned} of {size}" + " llama" * llama
    return Case("prepare_attention", name, build, 1e-9)


def attention(
    n: int, heads: int, key_heads: int, size: int, depth: int, *, gate: bool = False, spare: int = 300
) -> Case:
    def build(on: Inputs) -> None:
        keys, values = (_cache(on, key_heads, depth + n + spare, size) for _ in range(2))
        q = on.normal(n, heads, size, scale=2)
        ops.attention(q, keys, values, _position(on, depth), _heads(on, n, heads, size) if gate else None)

    name = f"n={n} heads={heads}/{key_heads} size={size} depth={depth}" + " gate" * gate
    return Case("attention", name, build, HALF_BOUND)


def causal_conv(n: int, channels: int, width: int, *, bias: bool, silu: bool) -> Case:
    def build(on: Inputs) -> None:
        window, taps = on.normal(channels, width - 1 + n), on.uniform(-1, 1, channels, width)
        ops.causal_conv(window, taps, on.uniform(-1, 1, channels) if bias else None, silu=silu)

    name = f"n={n} channels={channels} width={width}" + " bias" * bias + " silu" * silu
    return Case("causal_conv", name, build, FLOAT32_BOUND)


def conv_update(n: int, channels: int, model: str) -> Case:
    def build(on: Inputs) -> None:
        width = 3 if model == "lfm2" else 4
        before, after, x = on.normal(n, 3 * channels).split(channels, channels, channels)
        node = ops.ConvUpdate(
            out=Tensor.empty((n, channels)),
            taps=on.uniform(-1, 1, channels, width),
            bias=on.uniform(-1, 1, channels) if model == "mamba" else None,
            silu=model != "lfm2",
            state=on.normal(channels, width - 1, role=Role.STATE),
            x=x,
        )
        if model == "lfm2":
            node.input_gate, node.output_gate = before, after
        ops.emit(node)

    return Case("conv_update", f"n={n} channels={channels} {model}", build, FLOAT32_BOUND)


def delta_rule(n: int, key_heads: int, heads: int, size: int, *, fastest: float = 2, alike: float = 0) -> Case:
    """`alike` is added to every key: real ones point much the same way, which is hard on chunked forms."""

    def draw(rng: np.random.Generator) -> Array:
        return rng.standard_normal((n, (2 * key_heads + heads) * size), np.float32) + np.float32(alike)

    def build(on: Inputs) -> None:
        parts = on.random(draw).split(key_heads * size, key_heads * size, heads * size)
        q, k, v = (part.reshape(n, -1, size) for part in parts)
        state = on.normal(heads, size, size, scale=0.1, role=Role.STATE)
        rate, bias = on.uniform(-fastest, -0.001, heads), on.uniform(-4, 1, heads)
        ops.delta_rule(state, q, k, v, alpha=on.normal(n, heads), beta=on.normal(n, heads), rate=rate, alpha_bias=bias)

    name = f"n={n} heads={heads}/{key_heads} size={size} rate={fastest}" + " alike" * bool(alike)
    return Case("delta_rule", name, build, 5 * HALF_BOUND)


def selective_scan(n: int, channels: int, size: int = 16) -> Case:
    def build(on: Inputs) -> None:
        _, b, c = on.normal(n, 12 + 2 * size).split(12, size, size)
        state, x, dt = (
            on.normal(channels, size, role=Role.STATE),
            on.normal(n, channels),
            on.normal(n, channels, scale=3),
        )
        bias, a, d = (
            on.uniform(-6, -2, channels),
            on.uniform(-16, -1, channels, size),
            on.uniform(0, 2, channels),
        )
        ops.selective_scan(state, x, dt=dt, dt_bias=bias, a=a, b=b, c=c, d=d)

    return Case("selective_scan", f"n={n} channels={channels} state={size}", build, 1e-9)


def route(n: int, experts: int, used: int) -> Case:
    def build(on: Inputs) -> None:  # rounded, for ties
        ops.route(
            on.random(lambda rng: rng.standard_normal((n, experts), np.float32).round(1) + np.float32(9)),
            used,
        )

    return Case("route", f"n={n} {used} of {experts}", build, FLOAT32_BOUND)


def mix_experts(n: int, used: int, width: int, *, residual: bool) -> Case:
    def build(on: Inputs) -> None:
        parts = on.normal(n, used, width), on.normal(n, used), on.normal(n, width), on.normal(n, 1)
        ops.emit(ops.MixExperts(Tensor.empty((n, width)), *parts, on.normal(n, width) if residual else None))

    return Case("mix_experts", f"n={n} used={used} width={width}" + " residual" * residual, build, FLOAT32_BOUND)


LOGITS: dict[str, Callable[[Array], Array]] = {
    "normal": lambda x: x,
    "ties": np.round,
    "equal": np.ones_like,
    "rising": np.sort,
    "negative": lambda x: x - 100,
    "NaN": lambda x: np.where(x == x[5], np.nan, x),
}


def top_k(vocabulary: int, k: int, logits: str = "normal") -> Case:
    def build(on: Inputs) -> None:
        values = on.random(lambda rng: LOGITS[logits](rng.standard_normal(vocabulary, np.float32) * 3))
        penalties = on.random(lambda rng: (rng.random(vocabulary) < 0.1).astype(np.float32))
        ops.top_k(values, penalties, Tensor.empty((k,)), Tensor.empty((k,), I32))

    return Case("top_k", f"{k} of {vocabulary} {logits}", build, 1e-30)


def _tests() -> Iterator[Case]:
    yield from (rms_norm(*shape) for shape in ((1, 64), (7, 576), (3, 5120), (2, 90), (5, 3, 32), (9, 4, 256)))
    for op in (ops.add, ops.mul, ops.silu_mul):
        yield from (elementwise(op, 1, 96), elementwise(op, 37, 1030), elementwise(op, 5, 64, broadcast=True))
    for n in (1, 37):
        yield from (rope(n, 3, 32, 32, 0, adjacent=True), rope(n, 2, 256, 64, 200_000, adjacent=False))
        yield store_cache(n, 2, 64, 250)
        yield from (
            prepare_attention(n, 9, 3, 64, 64, llama=True),
            prepare_attention(n, 4, 2, 32, 32, llama=False),
        )
        yield prepare_attention(n, 6, 1, 256, 64, llama=False)
        yield from (route(n, 6, 2), route(n, 256, 8))
        yield from (mix_experts(n, 2, 64, residual=False), mix_experts(n, 8, 520, residual=True))
    for n, depth in ((1, 0), (1, 700), (3, 30), (70, 0), (24, 300)):
        yield from (
            attention(n, 2, 1, 32, depth),
            attention(n, 9, 3, 64, depth),
            attention(n, 6, 1, 256, depth, gate=True),
        )
    yield from (attention(n, 2, 2, 128, 256 - n, spare=0) for n in (1, 16, 80))
    yield from (attention(n, 20, 1, 80, 40) for n in (1, 20))
    for n in (1, 2, 75):
        yield from (
            causal_conv(n, 136, 4, bias=True, silu=True),
            causal_conv(n, 64, 3, bias=False, silu=False),
        )
        yield from (conv_update(n, 136, model) for model in ("qwen35", "mamba", "lfm2"))
        yield from (delta_rule(n, 2, 4, 32), delta_rule(n, 1, 2, 128))
        yield selective_scan(n, 136)
    yield from (delta_rule(150, 1, 3, 64, fastest=60), delta_rule(200, 1, 1, 64, fastest=0.01, alike=3))
    yield from (top_k(40, 40), top_k(320, 64), top_k(320, 1))
    yield from (top_k(20_011, 64, logits) for logits in LOGITS)


def _benchmarks() -> Iterator[Case]:
    """The sizes of Qwen3.5 27B, 4B and 35B-A3B, LFM2.5, Mamba 2.8B and SmolLM2."""
    for n in (1, 512, 2048):
        yield from (rms_norm(n, 5120), elementwise(ops.silu_mul, n, 17408))
        yield prepare_attention(n, 24, 4, 256, 64, llama=False)
        yield from (
            attention(n, 24, 4, 256, 100, gate=True),
            attention(n, 32, 8, 64, 100),
            attention(n, 9, 3, 64, 100),
        )
        yield from (conv_update(n, 10240, "qwen35"), causal_conv(n, 10240, 4, bias=False, silu=True))
        yield from (delta_rule(n, 16, 48, 128), delta_rule(n, 16, 32, 128), selective_scan(n, 5120))
        yield from (route(n, 256, 8), mix_experts(n, 8, 2048, residual=True))
    yield from (attention(n, 16, 4, 256, 16384, gate=True) for n in (1, 512))
    yield top_k(248_320, 64)


TESTS, BENCHMARKS = list(_tests()), list(_benchmarks())
