"""Batches of up to 64 tokens times weights of 16 or 8 bits. A token gets the same bits in a batch of any size."""

from collections.abc import Sequence
from dataclasses import replace

from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.mul_mat import dense_mat_vec, operands, tiles
from bitlane.backends.gpu.mul_mat.operands import Product
from bitlane.backends.kernel import Kernel, Refusal, unless
from bitlane.ops import MulMat, Operand
from bitlane.ops.family import Family
from bitlane.quants import Packed, is_quantized
from bitlane.tensor import BF16, F16, U8, Tensor, ceil_div

SIZES = (1, 8, 16, 32, 64)  # of a batch
WARPS, NARROW_WARPS, STEP_BYTES = 8, 4, 544
MOST_FLOAT8_TOKENS = 128  # where speed alone decides
TILE_ROWS, LEAST_ROWS = 16, 4


def _suits(weight: Operand, device: Gpu) -> bool:
    """It reads 16 aligned bytes at a time."""
    if isinstance(weight, Packed):
        return not is_quantized(weight) and weight.shape[-1] % 16 == 0
    multiplies = weight.dtype == F16 or (weight.dtype == BF16 and device.target.has_bf16)
    return multiplies and weight.shape[-1] % 8 == 0 and weight.row_alignment >= 16


def gate(node: MulMat, device: Gpu) -> Refusal | None:
    is_float8 = all(isinstance(weight, Packed) for weight in node.weights)
    is_few_float8 = not node.family and is_float8 and node.x.shape[0] <= MOST_FLOAT8_TOKENS
    return (
        unless(not any(map(is_quantized, node.weights)), "the weights are quantized")
        or unless(node.family is Family.DECODE or is_few_float8, "it is for replies")
        or unless(device.target.has_mma, "it needs tensor cores")
        or unless(any(_suits(weight, device) for weight in node.weights), "it takes aligned rows of 16 or 8 bits")
        or unless(node.x.size > 0 and node.x.shape[0] <= operands.GRID_Y_LIMIT, "x is empty, or too tall for its grid")
        or operands.need_aligned_operands(node)
    )


def _block_rows(rows: int, size: int, device: Gpu) -> int:
    """Every block reads all of x, so more tokens want more rows. Few rows are spread over all the multiprocessors."""
    each = 2 * TILE_ROWS if size >= 32 else TILE_ROWS
    while each > max(LEAST_ROWS, min(size, TILE_ROWS)) and rows < each * device.target.multiprocessors // 2:
        each //= 2
    return each


def _multiply(node: MulMat, alike: Sequence[Product], device: Gpu) -> list[Launch]:
    (tokens, k), kind, activation = node.x.shape, operands.kind_of(alike[0].weight), operands.activation(node)
    half, size = BF16 if kind == BF16 else F16, next((size for size in SIZES if size >= tokens), SIZES[-1])
    batches, steps, launches, narrowed = ceil_div(tokens, size), tiles.steps_of(k), [], None
    if size > 1:
        narrowed = Tensor.empty((batches * size * steps, STEP_BYTES), U8)
        kernel = instance("mul_mat/narrow.cu", "narrow_steps", half, node.x.dtype)
        grid = ceil_div(steps, NARROW_WARPS), tokens
        launches.append(launch(kernel, grid, NARROW_WARPS * WARP, narrowed, size, activation))
    each = _block_rows(sum(product.rows for product in alike), size, device)
    blocks = [ceil_div(product.rows, each) for product in alike]
    kernel = instance("mul_mat/float_batch.cu", "float_batch", kind, half, node.x.dtype, size, 1 + (size >= 32))
    arguments = operands.products(node, alike, blocks), activation, narrowed, tokens, each
    return [*launches, launch(kernel, (sum(blocks), batches), WARPS * WARP, *arguments)]


def plan(node: MulMat, device: Gpu) -> list[Launch]:
    launches = []
    for alike in operands.by_kind(node):
        if all(_suits(product.weight, device) for product in alike):
            launches += _multiply(node, alike, device)
        else:
            weights, outs = zip(*alike, strict=True)
            launches += dense_mat_vec.plan(replace(node, weights=weights, outs=outs), device)
    return launches


KERNEL = Kernel("float_batch", MulMat, gate, plan)
