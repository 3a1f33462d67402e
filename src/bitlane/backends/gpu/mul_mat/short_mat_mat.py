"""Low-rank projections, such as Mamba's dt: with a short k, converting x for BLAS would cost half as much again."""

from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.mul_mat import operands
from bitlane.backends.kernel import Kernel, Refusal, unless
from bitlane.ops import Family, MulMat
from bitlane.tensor import BF16, ceil_div

SIDE, MOST_K, WARPS = 64, 128, 8


def gate(node: MulMat, device: Gpu) -> Refusal | None:
    tokens, k = node.x.shape
    return (
        unless(all(operands.kind_of(weight) == BF16 for weight in node.weights), "the weights are not bfloat16")
        or unless(0 < k <= MOST_K, f"it takes k from 1 to {MOST_K}")
        or unless(device.target.has_mma and device.target.has_bf16, "it needs bfloat16 tensor cores")
        or unless(node.family is Family.PREFILL if node.family else tokens > 1, "it is for prompts")
        or unless(not node.norm and not node.gate, "it takes no norm or gate")
        or unless(tokens <= SIDE * operands.GRID_Y_LIMIT, "there are too many tokens for its grid")
        or operands.need_operands(node)
    )


def plan(node: MulMat, device: Gpu) -> list[Launch]:
    kernel, launches = instance("mul_mat/short_mat_mat.cu", "short_mat_mat", node.x.dtype), []
    tokens, k = node.x.shape
    for alike in operands.by_kind(node):
        blocks = [ceil_div(product.rows, SIDE) for product in alike]
        arguments = operands.products(node, alike, blocks), operands.rows(node.x), tokens, k
        launches.append(launch(kernel, (sum(blocks), ceil_div(tokens, SIDE)), WARPS * WARP, *arguments))
    return launches


KERNEL = Kernel("short_mat_mat", MulMat, gate, plan)
