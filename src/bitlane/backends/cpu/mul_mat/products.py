"""mul_mat in its regimes, and its indexed form. Each encodes the activation once, then multiplies.

Within a family, the count of tokens chooses only between kernels that give the same bits.
"""

from bitlane import ops
from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.cpu.layers.views import rows, tasks_for
from bitlane.backends.cpu.mul_mat.codecs import RUN, Codec, amx_codec, codec_of, float_rows, weights
from bitlane.backends.kernel import Kernel, Refusal, need_dense, need_rows, unless
from bitlane.backends.steps import Argument
from bitlane.ops.family import Family
from bitlane.ops.mul_mat import Projection
from bitlane.quants import is_quantized
from bitlane.tensor import FLOATS, I32, U8, Tensor, ceil_div, round_up

# Up to this many tokens, streaming the weights is faster than the GEMM.
MOST_STREAMED_PACKED, MOST_STREAMED_FLOAT = {"avx512": 20, "avx2": 12, "neon": 12, "portable": 12}, 16
# The most tokens for which the weights are streamed once.
STREAM_WIDTH = 64
# From this many on, the matrix unit makes up for decoding the weights further.
LEAST_AMX_TOKENS = 48
# A task of the GEMM keeps its tokens' records for one slab in L2, and their sums for a band of tiles.
SLAB_RECORD_BYTES, MOST_GEMM_TOKENS, BAND_TILES = 400_000, 512, 16
# One expert's batch, and the bytes of its records.
MOST_IN_BATCH, BATCH_BYTES = 64, 1 << 18
# Less work than this, in weights times tokens, is done sooner than another thread can be handed it.
LEAST_WORK_PER_TASK = 1 << 17
# Further tasks only even the threads out, and each starts its streams with nothing prefetched.
LEAST_WORK_PER_FURTHER_TASK = 1 << 19


def _matrix(tensor: Tensor) -> Tensor:
    """An indexed operand has a row for each slot."""
    return tensor if tensor.ndim == 2 else tensor.reshape(tensor.shape[0] * tensor.shape[1], tensor.shape[2])


def _shares_scales(node: Projection) -> bool:
    """Whether the GEMM may encode coarsely, which streaming never does."""
    return node.family is not Family.DECODE


def _slab_runs(codec: Codec, k: int) -> int:
    return max(1, ceil_div(min(k, int(codec.slab)), RUN))


def _encoding(codec: Codec, tokens: int, k: int, width: int | None) -> tuple[int, Tensor, int, int]:
    runs = ceil_div(k, RUN)
    slab_runs = max(1, runs) if width else _slab_runs(codec, k)
    width = width or codec.gemm_width
    records = Tensor.empty((round_up(tokens, width), round_up(runs, slab_runs), codec.record_bytes), U8)
    return codec.address, records, width, slab_runs


def _encode(node: Projection, cpu: Cpu, width: int | None, multiplier: Codec | None = None) -> tuple[Call, Argument]:
    """The step that encodes the activation, and the list of products that read it.

    Without a `width` the records are for the GEMM. A `multiplier` takes the place of each weight's own codec.
    """
    x, gate = _matrix(node.x), node.gate and _matrix(node.gate)
    tokens, k = x.shape
    tasks = tasks_for(cpu, tokens, x.size)
    residual = rows(node.residual if isinstance(node, ops.MulMat) else None)
    encodings: dict[int, tuple[int, Tensor, int, int]] = {}
    products = []
    for weight, out in zip(node.weights, node.outs, strict=True):
        codec = multiplier or codec_of(cpu, weight)
        if codec.encode not in encodings:
            encodings[codec.encode] = _encoding(codec, tokens, k, width)
        records = encodings[codec.encode][1]
        products.append((weights(cpu, weight), codec.address, records, float_rows(_matrix(out)), residual))
    norm_size = node.norm.size if node.norm else 0
    activation = float_rows(x), rows(gate), node.norm, tokens, k, norm_size, float(node.eps), node.curve
    staging = rows(Tensor.empty((tasks, round_up(k, RUN))))
    step = call(
        "encode", tasks, activation, staging, not width and _shares_scales(node), (len(encodings), *encodings.values())
    )
    return step, (len(products), *products)


def _tasks(node: Projection, cpu: Cpu) -> int:
    work = sum(out.size for out in node.outs) * node.x.shape[-1]
    return max(min(cpu.threads, cpu.tasks(work, LEAST_WORK_PER_TASK)), cpu.tasks(work, LEAST_WORK_PER_FURTHER_TASK))


def _need_layout(node: Projection) -> Refusal | None:
    floats = (weight for weight in node.weights if isinstance(weight, Tensor))
    return need_rows(node.x, *node.outs, *floats, dtypes=FLOATS) or need_rows(node.gate, node.norm)


def _gemm_gate(node: ops.MulMat, cpu: Cpu) -> Refusal | None:
    return _need_layout(node) or need_rows(node.residual)


def _rounds_as_streamed(node: ops.MulMat, cpu: Cpu) -> bool:
    """Whether the kernel that takes many of this family's tokens gives the bits that streaming does."""
    if not all(map(is_quantized, node.weights)):
        return False
    is_coarse = amx_codec(cpu.isa) or any(codec_of(cpu, weight).multiply_shared_panel for weight in node.weights)
    return not (is_coarse and _shares_scales(node))


def _stream_gate(node: ops.MulMat, cpu: Cpu) -> Refusal | None:
    may_stream = node.family is not Family.PREFILL or _rounds_as_streamed(node, cpu)
    return unless(may_stream, "a longer prompt would round otherwise") or _gemm_gate(node, cpu)


def _vector_gate(node: ops.MulMat, cpu: Cpu) -> Refusal | None:
    return unless(node.x.shape[0] == 1, "it takes one token") or _stream_gate(node, cpu)


def _batch_gate(node: ops.MulMat, cpu: Cpu) -> Refusal | None:
    tokens = node.x.shape[0]
    most = MOST_STREAMED_PACKED[cpu.isa] if is_quantized(node.weights[0]) else MOST_STREAMED_FLOAT
    must_stream = node.family is Family.DECODE and not _rounds_as_streamed(node, cpu)
    return unless(tokens > 1 and (must_stream or tokens <= most), f"it takes 2 to {most} tokens") or _stream_gate(
        node, cpu
    )


def _stream_plan(node: ops.MulMat, cpu: Cpu) -> list[Call]:
    tokens = node.x.shape[0]
    width = ceil_div(tokens, ceil_div(tokens, STREAM_WIDTH))
    encode, products = _encode(node, cpu, width)
    return [encode, call("mul_mat_stream", _tasks(node, cpu), tokens, width, products)]


def _blocked_plan(node: ops.MulMat, cpu: Cpu, entry: str, multiplier: Codec | None = None) -> list[Call]:
    tokens, k = node.x.shape
    codec = multiplier or codec_of(cpu, node.weights[0])
    encode, products = _encode(node, cpu, None, multiplier)
    token_parts = ceil_div(
        tokens, min(MOST_GEMM_TOKENS, SLAB_RECORD_BYTES // (_slab_runs(codec, k) * codec.record_bytes))
    )
    bands = ceil_div(sum(out.shape[1] for out in node.outs), BAND_TILES * codec.lanes)
    row_parts = max(ceil_div(_tasks(node, cpu), token_parts), bands - bands % cpu.threads)
    return [encode, call(entry, row_parts * token_parts, tokens, token_parts, _shares_scales(node), products)]


def _gemm_plan(node: ops.MulMat, cpu: Cpu) -> list[Call]:
    return _blocked_plan(node, cpu, "mul_mat_gemm")


def _amx_gate(node: ops.MulMat, cpu: Cpu) -> Refusal | None:
    return (
        unless(all(map(is_quantized, node.weights)), "it would round float weights")
        or unless(node.family is not Family.DECODE, "it is for prompts")
        or unless(
            bool(node.family) or node.x.shape[0] >= LEAST_AMX_TOKENS, f"it takes {LEAST_AMX_TOKENS} tokens or more"
        )
        or unless(amx_codec(cpu.isa) is not None, "it needs Intel's AMX")
        or _gemm_gate(node, cpu)
    )


def _amx_plan(node: ops.MulMat, cpu: Cpu) -> list[Call]:
    return _blocked_plan(node, cpu, "mul_mat_amx", amx_codec(cpu.isa))


def _indexed_gate(node: ops.MulMatIndexed, cpu: Cpu) -> Refusal | None:
    for tensor in filter(None, (node.x, node.gate, *node.outs)):
        if not tensor.try_reshape(tensor.shape[0] * tensor.shape[1], tensor.shape[2]):
            return Refusal(f"the rows of {tensor} are not evenly spaced", tensor)
    return _need_layout(node) or need_dense(node.ids, dtypes=(I32,))


def _indexed_plan(node: ops.MulMatIndexed, cpu: Cpu) -> list[Call]:
    experts, _, k = node.weights[0].shape
    slots, used = node.ids.size, node.ids.shape[1]
    token_bytes = ceil_div(k, RUN) * max(codec_of(cpu, weight).record_bytes for weight in node.weights)
    most_in_batch = min(MOST_IN_BATCH, ceil_div(BATCH_BYTES, max(1, token_bytes)))
    schedule = tuple(Tensor.empty(shape, I32) for shape in ((1,), (slots, 3), (slots,)))
    encode, products = _encode(node, cpu, 1)
    return [
        call("sort_slots", 1, schedule, Tensor.empty((experts + 1,), I32), node.ids, slots, experts, most_in_batch),
        encode,
        call("mul_mat_indexed", _tasks(node, cpu), schedule, experts, used // node.x.shape[1], products),
    ]


KERNELS = (
    Kernel("mul_mat_vector", ops.MulMat, _vector_gate, _stream_plan),
    Kernel("mul_mat_batch", ops.MulMat, _batch_gate, _stream_plan),
    Kernel("mul_mat_amx", ops.MulMat, _amx_gate, _amx_plan),
    Kernel("mul_mat_gemm", ops.MulMat, _gemm_gate, _gemm_plan),
    Kernel("mul_mat_indexed", ops.MulMatIndexed, _indexed_gate, _indexed_plan),
)
