"""Cases for the ops between a model's projections, with the views that models pass them."""

import math
from collections.abc import Callable, Iterator

import numpy as np

from bitlane import ops
from bitlane.harness.case import Case, Inputs
from bitlane.harness.cases.batches import UNEVEN_PROMPTS, UNEVEN_REPLIES, Layout, one, replies
from bitlane.ops import Family
from bitlane.ops.rope import Temperature
from bitlane.ops.sample import ADJUSTMENT, Draw, encode_draws
from bitlane.tensor import I32, Array, Role, Tensor, ceil_div

# Kernels may multiply in 16 bits on tensor cores, and round to a 16-bit cache a last place apart.
FLOAT32_BOUND, HALF_BOUND = 1e-10, 2e-6


def _frequencies(on: Inputs, pairs: int) -> Tensor:
    return on.array((1e6 ** -(np.arange(pairs) / pairs)).astype(np.float32), Role.WEIGHT)


def _heads(on: Inputs, n: int, heads: int, size: int) -> Tensor:
    """Every other head, as a query lies beside its gate."""
    return on.normal(n, heads, 2 * size)[..., :size]


def rms_norm(*shape: int) -> Case:
    def build(on: Inputs) -> None:
        x = on.normal(*shape) if len(shape) == 2 else _heads(on, *shape)
        ops.rms_norm(x, on.uniform(0.5, 1.5, shape[-1]), 1e-6)

    return Case("rms_norm", str(shape), build, FLOAT32_BOUND)


def closing_norm(*shape: int) -> Case:
    """With a weight for each head, a residual and a factor."""

    def build(on: Inputs) -> None:
        weight, factor = on.uniform(0.5, 1.5, *shape[1:]), on.uniform(0.5, 0.9, 1)
        ops.emit(ops.RmsNorm(Tensor.empty(shape), on.normal(*shape), weight, 1e-6, on.normal(*shape), factor))

    return Case("rms_norm", f"{shape} residual", build, FLOAT32_BOUND)


def layer_norm(n: int, width: int) -> Case:
    def build(on: Inputs) -> None:
        ops.layer_norm(on.uniform(1, 3, n, width), on.uniform(0.5, 1.5, width), on.uniform(-1, 1, width), 1e-5)

    return Case("layer_norm", f"({n}, {width})", build, FLOAT32_BOUND)


def elementwise(op: Callable[..., Tensor], n: int, width: int, *, broadcast: int = 0, scale: float = 30) -> Case:
    """The second operand may be a vector of `broadcast` numbers."""

    def build(on: Inputs) -> None:
        a = on.normal(n, 3 * width, scale=scale)[:, width:-width]
        op(a, on.normal(broadcast, scale=9) if broadcast else on.normal(n, width))

    name = f"({n}, {width})" + (" scalar" if broadcast == 1 else " broadcast" * bool(broadcast))
    return Case(op.__name__, name, build, FLOAT32_BOUND)


def _expert_ids(on: Inputs, experts: int, *shape: int) -> Tensor:
    return on.random(lambda rng: rng.integers(experts, size=shape, dtype=np.int32))


def clamped_swiglu(n: int, width: int, *, biases: bool) -> Case:
    def build(on: Inputs) -> None:
        node = ops.ClampedSwiglu(
            Tensor.empty((n, width)), on.normal(n, width, scale=6), on.normal(n, width, scale=6), 7, 1.702
        )
        if biases:
            node.ids, node.gate_biases, node.x_biases = _expert_ids(on, 6, n), on.normal(6, width), on.normal(6, width)
        ops.emit(node)

    return Case("clamped_swiglu", f"({n}, {width})" + " biases" * biases, build, FLOAT32_BOUND)


def rope(layout: Layout, heads: int, size: int, turned: int, *, adjacent: bool, magnitude: float = 1) -> Case:
    def build(on: Inputs) -> None:
        x, frequencies = _heads(on, layout.rows, heads, size), _frequencies(on, turned // 2)
        ops.rope(x, frequencies, layout.batch(on), adjacent=adjacent, magnitude=magnitude)

    return Case("rope", f"{layout} heads={heads} {turned} of {size}" + " adjacent" * adjacent, build, FLOAT32_BOUND)


def store_cache(layout: Layout, heads: int, size: int, *, scale: float = 1, q8: bool = False) -> Case:
    def build(on: Inputs) -> None:
        x = on.normal(layout.rows, heads, 2 * size, scale=scale)[..., :size]
        ops.store_cache(layout.cache(on, heads, size, q8=q8), x, layout.batch(on))

    return Case(
        "store_cache",
        f"{layout} heads={heads} size={size}" + " huge" * (scale > 1) + " tiny" * (scale < 1) + " q8_0" * q8,
        build,
    )


def prepare_attention(layout: Layout, heads: int, key_heads: int, size: int, turned: int, *, llama: bool) -> Case:
    def build(on: Inputs) -> None:
        n, caches = layout.rows, [layout.cache(on, key_heads, size) for _ in range(2)]
        q, k, v = _heads(on, n, heads, size), on.normal(n, key_heads, size), on.normal(n, key_heads, size)
        rotation = _frequencies(on, turned // 2), layout.batch(on), llama
        node = ops.PrepareAttention(Tensor.empty(q.shape), caches[0], caches[1], q, k, v, *rotation, eps=1e-6)
        if not llama:
            node.q_norm, node.k_norm, node.magnitude = on.uniform(0.5, 1.5, size), on.uniform(0.5, 1.5, size), 1.2
        ops.emit(node)

    name = f"{layout} heads={heads}/{key_heads} {turned} of {size}" + " llama" * llama
    return Case("prepare_attention", name, build, 1e-9)


def prepare_some(layout: Layout, sources: str) -> Case:
    """Those of q, k and v that `sources` names, with biases and norms. Without q there is no rope."""

    def build(on: Inputs) -> None:
        node = ops.PrepareAttention(None, None, None, None, None, None, None, layout.batch(on), eps=1e-6)
        for name in sources:
            setattr(node, name, on.normal(layout.rows, 2, 32))
            setattr(node, f"{name}_bias", on.uniform(-1, 1, 2, 32))
            setattr(node, f"{name}_norm", on.uniform(0.5, 1.5, 32))
        if node.q:
            node.out, node.frequencies = Tensor.empty(node.q.shape), _frequencies(on, 16)
            node.temperature = Temperature(0.25, 64)
        if node.k:
            node.keys, node.values = layout.cache(on, 2, 32), layout.cache(on, 2, 32)
        ops.emit(node)

    return Case("prepare_attention", f"{layout} {sources} with biases", build, 1e-9)


def windowed_attention(layout: Layout, heads: int, key_heads: int, size: int, window: int) -> Case:
    """With sinks, and a scale of its own."""

    def build(on: Inputs) -> None:
        keys, values = (layout.cache(on, key_heads, size, window) for _ in range(2))
        q, sinks = on.normal(layout.rows, heads, size), on.uniform(0, 6, heads)
        ops.attention(q, keys, values, layout.batch(on), scale=2 * size**-0.5, window=window, sinks=sinks)

    return Case("attention", f"{layout} heads={heads}/{key_heads} size={size} window={window}", build, HALF_BOUND)


def attention(layout: Layout, heads: int, key_heads: int, size: int, *, gate: bool = False, q8: str = "") -> Case:
    """`q8` has k if the keys are of 8 bits, and v if the values are."""

    def build(on: Inputs) -> None:
        keys, values = (layout.cache(on, key_heads, size, q8=name in q8) for name in "kv")
        q = on.normal(layout.rows, heads, size, scale=2)
        ops.attention(q, keys, values, layout.batch(on), _heads(on, layout.rows, heads, size) if gate else None)

    name = f"{layout} heads={heads}/{key_heads} size={size}" + " gate" * gate + f" q8_0={q8}" * bool(q8)
    return Case("attention", name, build, HALF_BOUND)


def causal_conv(layout: Layout, channels: int, width: int, *, bias: bool, silu: bool) -> Case:
    def build(on: Inputs) -> None:
        batch, states = layout.batch(on), layout.states(on, channels, width - 1)
        window, taps = on.normal(channels, batch.spans * (width - 1) + batch.rows), on.uniform(-1, 1, channels, width)
        ops.causal_conv(states, window, batch, taps, on.uniform(-1, 1, channels) if bias else None, silu=silu)

    name = f"{layout} channels={channels} width={width}" + " bias" * bias + " silu" * silu
    return Case("causal_conv", name, build, FLOAT32_BOUND)


def conv_update(layout: Layout, channels: int, model: str) -> Case:
    def build(on: Inputs) -> None:
        width = 3 if model == "lfm2" else 4
        before, after, x = on.normal(layout.rows, 3 * channels).split(channels, channels, channels)
        node = ops.ConvUpdate(
            out=Tensor.empty(x.shape),
            taps=on.uniform(-1, 1, channels, width),
            bias=on.uniform(-1, 1, channels) if model == "mamba" else None,
            silu=model != "lfm2",
            states=layout.states(on, channels, width - 1),
            batch=layout.batch(on),
            x=x,
        )
        if model == "lfm2":
            node.input_gate, node.output_gate = before, after
        ops.emit(node)

    return Case("conv_update", f"{layout} channels={channels} {model}", build, FLOAT32_BOUND)


def delta_rule(layout: Layout, key_heads: int, heads: int, size: int, *, fastest: float = 2, alike: float = 0) -> Case:
    """`alike` is added to every key: real ones point much the same way, which is hard on chunked forms."""
    n = layout.rows

    def draw(rng: np.random.Generator) -> Array:
        return rng.standard_normal((n, (2 * key_heads + heads) * size), np.float32) + np.float32(alike)

    def build(on: Inputs) -> None:
        parts = on.random(draw).split(key_heads * size, key_heads * size, heads * size)
        q, k, v = (part.reshape(n, -1, size) for part in parts)
        states, batch = layout.states(on, heads, size, size, scale=0.1), layout.batch(on)
        alpha, beta = on.normal(n, heads), on.normal(n, heads)
        rate, bias = on.uniform(-fastest, -0.001, heads), on.uniform(-4, 1, heads)
        ops.delta_rule(states, batch, q, k, v, alpha=alpha, beta=beta, rate=rate, alpha_bias=bias)

    name = f"{layout} heads={heads}/{key_heads} size={size} rate={fastest}" + " alike" * bool(alike)
    return Case("delta_rule", name, build, 5 * HALF_BOUND)


def selective_scan(layout: Layout, channels: int, size: int = 16, groups: int = 1) -> Case:
    def build(on: Inputs) -> None:
        _, b, c = on.normal(layout.rows, groups, 12 + 2 * size).split(12, size, size)
        x, dt = on.normal(layout.rows, channels), on.normal(layout.rows, channels, scale=3)
        bias, a, d = on.uniform(-6, -2, channels), on.uniform(-16, -1, channels, size), on.uniform(0, 2, channels)
        states = layout.states(on, channels, size)
        ops.selective_scan(states, layout.batch(on), x, dt=dt, dt_bias=bias, a=a, b=b, c=c, d=d)

    return Case(
        "selective_scan", f"{layout} channels={channels} state={size}" + f" groups={groups}" * (groups > 1), build, 1e-9
    )


def selective_heads(layout: Layout, heads: int, head_size: int, size: int, groups: int) -> Case:
    def build(on: Inputs) -> None:
        n, channels = layout.rows, heads * head_size
        x, b, c = on.normal(n, channels + 2 * groups * size).split(channels, groups * size, groups * size)
        b, c = b.reshape(n, groups, size), c.reshape(n, groups, size)
        gate, dt = on.normal(n, channels + heads, scale=2).split(channels, heads)
        bias, a, d = on.uniform(-6, -2, heads), on.uniform(-16, -1, heads), on.uniform(0, 2, heads)
        states = layout.states(on, channels, size)
        ops.selective_scan(states, layout.batch(on), x, dt=dt, dt_bias=bias, a=a, b=b, c=c, d=d, gate=gate)

    return Case("selective_scan", f"{layout} heads={heads}x{head_size} state={size} groups={groups}", build, 1e-9)


def route(n: int, experts: int, used: int) -> Case:
    def build(on: Inputs) -> None:  # rounded, for ties
        ops.route(
            on.random(lambda rng: rng.standard_normal((n, experts), np.float32).round(1) + np.float32(9)),
            used,
        )

    return Case("route", f"n={n} {used} of {experts}", build, FLOAT32_BOUND)


def route_by_sigmoids(n: int, experts: int, used: int, *, normalized: bool) -> Case:
    def build(on: Inputs) -> None:
        outs, biases = (Tensor.empty((n, used), I32), Tensor.empty((n, used))), on.uniform(-0.2, 0.2, 2, experts)
        ops.emit(ops.Route(*outs, on.normal(n, experts), True, normalized, 2.5, biases[0], biases[1]))

    return Case("route", f"n={n} {used} of {experts} sigmoids" + " normalized" * normalized, build, FLOAT32_BOUND)


def mix_scaled_experts(n: int, used: int, width: int) -> Case:
    def build(on: Inputs) -> None:
        node = ops.MixExperts(Tensor.empty((n, width)), on.normal(n, used, width), on.normal(n, used))
        node.ids, node.scales, node.biases = _expert_ids(on, 6, n, used), on.normal(6, 1), on.normal(6, width)
        ops.emit(node)

    return Case("mix_experts", f"n={n} used={used} width={width} scales biases", build, FLOAT32_BOUND)


def mix_experts(n: int, used: int, width: int, *, residual: bool) -> Case:
    def build(on: Inputs) -> None:
        parts = on.normal(n, used, width), on.normal(n, used), on.normal(n, width), on.normal(n, 1)
        ops.emit(ops.MixExperts(Tensor.empty((n, width)), *parts, on.normal(n, width) if residual else None))

    return Case("mix_experts", f"n={n} used={used} width={width}" + " residual" * residual, build, FLOAT32_BOUND)


def add_low_rank(n: int, ranks_by_width: dict[int, int], *, residual: bool = False) -> Case:
    def build(on: Inputs) -> None:
        updates = [
            (Tensor.empty((n, width)), on.normal(n, width), on.normal(n, rank), on.uniform(-1, 1, rank, width))
            for width, rank in ranks_by_width.items()
        ]
        outs, bases, xs, factors = zip(*updates, strict=True)
        ops.emit(ops.AddLowRank(outs, bases, xs, factors, on.normal(*outs[0].shape) if residual else None))

    name = " ".join(f"{rank}x{width}" for width, rank in ranks_by_width.items())
    return Case("add_low_rank", f"n={n} {name}" + " residual" * residual, build, FLOAT32_BOUND)


LOGITS: dict[str, Callable[[Array], Array]] = {
    "normal": lambda x: x,
    "ties": np.round,
    "equal": np.ones_like,
    "rising": np.sort,
    "negative": lambda x: x - 100,
    "NaN": lambda x: np.where(x == x[0, 5], np.nan, x),
    "apart": lambda x: x / 100 + 10 * (np.arange(x.shape[1], dtype=np.float32) % 1024 < 8),  # few threads own the best
}


def _draws(rng: np.random.Generator, rows: int, vocabulary: int) -> Iterator[Draw]:
    """The first is the default one, and the others have every kind of option."""
    yield Draw(40, 0.95, math.log(0.05), 0.8, rng.random())
    for row in range(1, rows):
        tokens = rng.permutation(vocabulary)[: min(vocabulary // 2, 1500)]
        adjustments = np.array([(token, rng.uniform(1, 2), rng.normal(0, 4)) for token in tokens], ADJUSTMENT)
        mask = rng.integers(-(2**31), 2**31, ceil_div(vocabulary, 32), np.int32)
        filters = (1, 7, 64)[row % 3], (1, 0.7)[row % 2], (-math.inf, -2)[row // 2 % 2], rng.uniform(0.3, 9)
        yield Draw(*filters, rng.random(), adjustments if row % 4 == 1 else None, mask if row % 5 < 2 else None)


def sample(rows: int, vocabulary: int, logits: str = "normal") -> Case:
    def build(on: Inputs) -> None:
        values = on.random(
            lambda rng: LOGITS[logits](rng.standard_normal((rows, vocabulary), np.float32) * 3).astype(np.float32)
        )
        draws = on.random(lambda rng: np.frombuffer(encode_draws(list(_draws(rng, rows, vocabulary))), I32))
        ops.sample(values, draws, Tensor.empty((rows,), I32))

    return Case("sample", f"n={rows} of {vocabulary} {logits}", build, 1e-13)


def take(count: int) -> Case:
    def build(on: Inputs) -> None:
        values, places, others = (on.random(lambda rng: rng.integers(-1, 9, count, np.int32)) for _ in range(3))
        ops.take(values, places, others)

    return Case("take", f"n={count}", build)


def _tests() -> Iterator[Case]:
    yield from (rms_norm(*shape) for shape in ((1, 64), (7, 576), (3, 5120), (2, 90), (5, 3, 32), (9, 4, 256)))
    for op in (ops.add, ops.mul, ops.silu_mul):
        yield from (elementwise(op, 1, 96), elementwise(op, 37, 1030), elementwise(op, 5, 64, broadcast=64))
    yield from (elementwise(op, 9, 96, scale=2) for op in (ops.gelu_tanh_mul, ops.gelu_mul, ops.relu_mul))
    yield from (elementwise(op, 5, 320, broadcast=1) for op in (ops.mul, ops.soft_cap))
    yield from (closing_norm(3, 5120), closing_norm(5, 3, 90), layer_norm(1, 64), layer_norm(5, 1473))
    yield from (clamped_swiglu(1, 32, biases=False), clamped_swiglu(9, 1100, biases=True), mix_scaled_experts(9, 2, 64))
    yield from (route_by_sigmoids(9, 6, 1, normalized=False), route_by_sigmoids(9, 128, 6, normalized=True))
    for n in (1, 37):
        yield from (route(n, 6, 2), route(n, 256, 8))
        yield from (mix_experts(n, 2, 64, residual=False), mix_experts(n, 8, 520, residual=True))
        yield rope(one(n, 200_000), 2, 256, 64, adjacent=False, magnitude=1.3)
        yield from (add_low_rank(n, {523: 16}, residual=True), add_low_rank(n, {300: 48, 64: 16, 1: 16, 7: 32, 16: 16}))
    uneven = (UNEVEN_REPLIES, UNEVEN_PROMPTS)
    for layout in (one(1, 100), *uneven):
        yield from (rope(layout, 3, 32, 32, adjacent=True), store_cache(layout, 2, 64))
        yield prepare_attention(layout, 9, 3, 64, 64, llama=True)
        yield from (prepare_attention(layout, *sizes, llama=False) for sizes in ((4, 2, 32, 32), (6, 1, 256, 64)))
    yield store_cache(one(3), 2, 64, scale=50_000)
    for layout in (one(1), one(1, 700), one(3, 30), one(70), one(24, 300), *uneven):
        yield from (attention(layout, 2, 1, 32), attention(layout, 9, 3, 64), attention(layout, 6, 1, 256, gate=True))
    yield from (attention(layout, 2, 2, 128) for layout in (one(1, 255), one(64, 192), one(1, 2100), one(70, 2000)))
    yield from (attention(one(n, 70), 20, 1, 80) for n in (1, 20))
    yield from (store_cache(UNEVEN_PROMPTS, 2, 80, scale=scale, q8=True) for scale in (1e-6, 1, 30_000))
    for layout in uneven:
        yield from (attention(layout, 6, 1, 256, gate=True, q8="kv"), attention(layout, 2, 1, 80, q8="k"))
    yield attention(one(1, 700), 2, 1, 32, q8="v")
    for layout in uneven:
        yield from (prepare_some(layout, sources) for sources in ("qkv", "q", "kv"))
        yield from (windowed_attention(layout, 9, 3, 64, window) for window in (1, 24, 65, 66))
        yield from (selective_scan(layout, 96, groups=2), selective_heads(layout, 6, 12, 40, 2))
    for layout in (one(2, 190), one(20, 128)):
        yield from (windowed_attention(layout, 4, 1, 512, 100), attention(layout, 1, 1, 464, gate=True))
    yield from (windowed_attention(one(n, 2500), 2, 2, 128, 2100) for n in (1, 20))
    yield from (selective_heads(one(n), 2, 64, 128, 1) for n in (1, 40))
    for layout in (one(1), one(75), *uneven):
        yield from (
            causal_conv(layout, 136, 4, bias=True, silu=True),
            causal_conv(layout, 64, 3, bias=False, silu=False),
        )
        yield from (conv_update(layout, 136, model) for model in ("qwen35", "mamba", "lfm2"))
        yield from (delta_rule(layout, 2, 4, 32), delta_rule(layout, 1, 2, 128), selective_scan(layout, 136))
    yield delta_rule(Layout(Family.DECODE, ((5, 17), (0, 9)), padding=6), 2, 6, 128)
    yield from (delta_rule(one(150), 1, 3, 64, fastest=60), delta_rule(one(200), 1, 1, 64, fastest=0.01, alike=3))
    yield from (sample(12, 40), sample(30, 320), take(9), take(70))
    yield from (sample(3, 9011, logits) for logits in LOGITS)


def _benchmarks() -> Iterator[Case]:
    """The sizes of Qwen3.5 27B, 4B and 35B-A3B, LFM2.5, Mamba 2.8B, SmolLM2, Gemma 4 31B, gpt-oss and Nemotron 3."""
    for layout in (one(1, 128), replies(32, 128), one(512, 128), one(2048, 128)):
        n = layout.rows
        yield from (rms_norm(n, 5120), elementwise(ops.silu_mul, n, 17408))
        yield prepare_attention(layout, 24, 4, 256, 64, llama=False)
        yield from (attention(layout, 24, 4, 256, gate=True), attention(layout, 32, 8, 64), attention(layout, 9, 3, 64))
        yield from (conv_update(layout, 10240, "qwen35"), causal_conv(layout, 10240, 4, bias=False, silu=True))
        yield from (delta_rule(layout, 16, 48, 128), delta_rule(layout, 16, 32, 128), selective_scan(layout, 5120))
        yield from (attention(layout, 32, 4, 512), selective_heads(layout, 64, 64, 128, 8))
        yield from (windowed_attention(layout, 32, 16, 256, 1024), windowed_attention(layout, 64, 8, 64, 128))
        yield from (route(n, 256, 8), mix_experts(n, 8, 2048, residual=True))
    yield from (attention(one(n, 16384), 16, 4, 256, gate=True, q8=q8) for n in (1, 512) for q8 in ("", "kv"))
    yield from (sample(n, 248_320) for n in (1, 32))


TESTS, BENCHMARKS = list(_tests()), list(_benchmarks())
