"""Kernels that treat each token's row by itself: the elementwise ops, the norms and mix_experts."""

from typing import Any

from bitlane import ops
from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import heads, rows, vector_width
from bitlane.backends.kernel import Kernel, Refusal, need_rows
from bitlane.ops.elementwise import ELEMENTWISE, Elementwise
from bitlane.tensor import I32, Tensor, ceil_div, round_up

THREADS, MOST_NORM_THREADS = 256, 512


def _need_rows(node: ops.Node, device: Gpu) -> Refusal | None:
    operands = {field: operand for field, operand in node.operands() if isinstance(operand, Tensor)}
    return need_rows(operands.pop("ids", None), dtypes=[I32]) or need_rows(*operands.values())


def _gate_elementwise(node: Elementwise, device: Gpu) -> Refusal | None:
    return need_rows(node.out, node.a, node.b[..., :1] if node.b_is_scalar else node.b)


def _plan_elementwise(node: Elementwise, device: Gpu) -> list[Launch]:
    (tokens, width), vector = node.out.shape, vector_width(node.out, node.a, None if node.b_is_scalar else node.b)
    op = f"Gated<{node.CURVE:d}>" if isinstance(node, ops.Gated) else type(node).__name__
    kernel = instance("layers/elementwise.cu", "elementwise", op, vector, node.b_is_scalar)
    grid = (tokens, ceil_div(width, THREADS * vector))
    return [launch(kernel, grid, THREADS, rows(node.out), rows(node.a), rows(node.b), width)]


def _plan_clamped_swiglu(node: ops.ClampedSwiglu, device: Gpu) -> list[Launch]:
    matrices, biases = (node.out, node.gate, node.x), (node.gate_biases, node.x_biases)
    (tokens, width), vector = node.out.shape, vector_width(*matrices, *biases)
    kernel = instance("layers/clamped_swiglu.cu", "clamped_swiglu", vector)
    operands = *map(rows, matrices), node.ids, *map(rows, biases), float(node.limit), float(node.steepness), width
    return [launch(kernel, (tokens, ceil_div(width, THREADS * vector)), THREADS, *operands)]


def _plan_rms_norm(node: ops.RmsNorm, device: Gpu) -> list[Launch]:
    tokens, head_count, width = node.as_heads(node.x).shape
    vector = vector_width(node.out, node.x, node.weight, node.residual)
    owned = ceil_div(width, vector * MOST_NORM_THREADS)
    threads = round_up(ceil_div(width, vector * owned), WARP)
    kernel = instance("layers/rms_norm.cu", "rms_norm", vector, owned, MOST_NORM_THREADS)
    out, x, residual = (heads(tensor and node.as_heads(tensor)) for tensor in (node.out, node.x, node.residual))
    operands = out, x, rows(node.weight.broadcast_to((head_count, width))), residual, node.factor
    return [launch(kernel, (tokens, head_count), threads, *operands, width, float(node.eps))]


def _plan_layer_norm(node: ops.LayerNorm, device: Gpu) -> list[Launch]:
    tokens, width = node.x.shape
    operands = rows(node.out), rows(node.x), node.weight, node.bias, width, float(node.eps)
    threads = min(MOST_NORM_THREADS, round_up(width, WARP))
    return [launch(instance("layers/layer_norm.cu", "layer_norm"), tokens, threads, *operands)]


def _plan_mix_experts(node: ops.MixExperts, device: Gpu) -> list[Launch]:
    tokens, used, width = node.routed.shape
    vector = vector_width(node.out, node.routed, node.shared, node.residual, node.biases)
    constants = used, vector, THREADS, bool(node.scales), bool(node.biases)
    kernel = instance("layers/mix_experts.cu", "mix_experts", *constants)
    threads = THREADS if tokens > 1 else WARP  # one token's loads come sooner through many multiprocessors
    others = map(rows, (node.shares, node.shared, node.shared_gate, node.residual))
    terms = rows(node.ids), rows(node.scales), rows(node.biases), node.biases.shape[0] if node.biases else 0
    grid = (tokens, ceil_div(width, threads * vector))
    return [launch(kernel, grid, threads, rows(node.out), heads(node.routed), *others, terms, width)]


KERNELS: tuple[Kernel[Any, Gpu], ...] = (
    *(Kernel(op.NAME, op, _gate_elementwise, _plan_elementwise) for op in ELEMENTWISE),
    Kernel("clamped_swiglu", ops.ClampedSwiglu, _need_rows, _plan_clamped_swiglu),
    Kernel("rms_norm", ops.RmsNorm, _need_rows, _plan_rms_norm),
    Kernel("layer_norm", ops.LayerNorm, _need_rows, _plan_layer_norm),
    Kernel("mix_experts", ops.MixExperts, _need_rows, _plan_mix_experts),
)
