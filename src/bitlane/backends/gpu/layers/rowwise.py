"""Kernels that treat each token's row by itself: add, mul, silu_mul, rms_norm and mix_experts."""

from bitlane import ops
from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import heads, rows, vector_width
from bitlane.backends.kernel import Kernel, Refusal, need_rows
from bitlane.ops.elementwise import Elementwise
from bitlane.tensor import Tensor, ceil_div, round_up

THREADS, MOST_NORM_THREADS = 256, 512


def _need_float_rows(node: ops.Node, device: Gpu) -> Refusal | None:
    return need_rows(*(operand for _, operand in node.operands() if isinstance(operand, Tensor)))


def _plan_elementwise(node: Elementwise, device: Gpu) -> list[Launch]:
    (tokens, width), vector = node.out.shape, vector_width(node.out, node.a, node.b)
    kernel = instance("layers/elementwise.cu", "elementwise", type(node).__name__, vector)
    grid = (tokens, ceil_div(width, THREADS * vector))
    return [launch(kernel, grid, THREADS, rows(node.out), rows(node.a), rows(node.b), width)]


def _plan_rms_norm(node: ops.RmsNorm, device: Gpu) -> list[Launch]:
    out, x = (tensor if tensor.ndim == 3 else tensor[:, None] for tensor in (node.out, node.x))
    width, vector = x.shape[2], vector_width(out, x, node.weight)
    threads = min(MOST_NORM_THREADS, round_up(width // vector, WARP))
    kernel = instance("layers/rms_norm.cu", "rms_norm", vector)
    return [launch(kernel, x.shape[:2], threads, heads(out), heads(x), node.weight, width, float(node.eps))]


def _plan_mix_experts(node: ops.MixExperts, device: Gpu) -> list[Launch]:
    tokens, used, width = node.routed.shape
    vector = vector_width(node.out, node.routed, node.shared, node.residual)
    kernel = instance("layers/mix_experts.cu", "mix_experts", used, vector, THREADS)
    threads = THREADS if tokens > 1 else WARP  # one token's loads come sooner through many multiprocessors
    others = map(rows, (node.shares, node.shared, node.shared_gate, node.residual))
    grid = (tokens, ceil_div(width, threads * vector))
    return [launch(kernel, grid, threads, rows(node.out), heads(node.routed), *others, width)]


KERNELS = (
    Kernel("add", ops.Add, _need_float_rows, _plan_elementwise),
    Kernel("mul", ops.Mul, _need_float_rows, _plan_elementwise),
    Kernel("silu_mul", ops.SiluMul, _need_float_rows, _plan_elementwise),
    Kernel("rms_norm", ops.RmsNorm, _need_float_rows, _plan_rms_norm),
    Kernel("mix_experts", ops.MixExperts, _need_float_rows, _plan_mix_experts),
)
