"""Batches of tokens times packed weights, on f16 tensor cores. A mixture of experts is first sorted into batches."""

import math
from collections.abc import Sequence

from bitlane.backends.gpu.device import KIB, WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.mul_mat import operands, tiles
from bitlane.backends.gpu.mul_mat.ends import activate, finish, scratch
from bitlane.backends.gpu.mul_mat.operands import Product
from bitlane.backends.kernel import Kernel, Refusal, unless
from bitlane.backends.steps import Argument
from bitlane.ops import MulMat, MulMatIndexed, Projection
from bitlane.quants import BlockFormat
from bitlane.tensor import F16, F32, I32, Tensor, ceil_div

MOST_TOKENS = 256
# Times, in steps of one block: for its start and end, and for the launch that adds up the parts of a split.
BLOCK_COST, FINISH_COST = 0.7, 2
RESIDENT_BLOCKS = {16: 4, 32: 3, 64: 2}  # for each size of batch, as mat_mat.cu's registers allow
WARPS, BLOCK_ROWS, SORT_THREADS = 4, 128, 1024
LEAST_CODEBOOK_ROOM, MOST_SPLITS = 8 * KIB, 16
SLACK = 1.5  # a batch holds this many times the pairs of an average expert


def _staged_bytes(format: BlockFormat, size: int) -> int:
    """Of mat_mat.cu's Staged."""
    return size * (4 * tiles.TILE_WIDTH + 8) + BLOCK_ROWS // tiles.TILE_ROWS * tiles.tile_bytes(format)


def _batches(node: Projection, device: Gpu) -> tuple[int, int]:
    """The size of a batch, and how many there can be."""
    formats, pairs = [alike[0].format for alike in operands.by_kind(node)], operands.pairs_of(node)
    room = device.target.shared_per_block - LEAST_CODEBOOK_ROOM
    worthwhile = RESIDENT_BLOCKS if device.target.has_mma else [min(RESIDENT_BLOCKS)]
    sizes = [size for size in worthwhile if all(_staged_bytes(format, size) <= room for format in formats)]
    bins, wanted = 1, float(pairs)
    if isinstance(node, MulMatIndexed):
        bins = node.weights[0].shape[0] + 1
        wanted = SLACK * pairs / bins
    size = next((size for size in sizes if size >= wanted), sizes[-1])
    return size, min(pairs, (pairs + bins * (size - 1)) // size)


def gate(node: Projection, device: Gpu) -> Refusal | None:
    routed = isinstance(node, MulMatIndexed)
    return (
        unless(operands.is_tiled(node), "the weights are dense")
        or unless(routed or device.target.has_mma, "on this GPU, only BLAS uses the tensor cores")
        or unless(routed or operands.pairs_of(node) <= MOST_TOKENS, f"it takes at most {MOST_TOKENS} tokens")
        or unless(_batches(node, device)[1] <= operands.GRID_Y_LIMIT, "there are too many tokens for one launch")
        or operands.need_operands(node)
    )


def _splits(load: float, steps: int, resident: int) -> int:
    """Into how many parts k is best cut, given the blocks for each multiprocessor if it is whole."""

    def cost(splits: int) -> float:
        blocks = max(math.ceil(load * splits), resident)  # with fewer, a multiprocessor is done no sooner
        return blocks * (ceil_div(steps, splits) + BLOCK_COST) + FINISH_COST * (splits > 1)

    return min(range(1, min(steps, MOST_SPLITS) + 1), key=cost)


def _multiply(node: Projection, alike: Sequence[Product], device: Gpu, batched: Argument) -> list[Launch]:
    format, steps, (size, batches) = alike[0].format, tiles.steps_of(node.x.shape[-1]), _batches(node, device)
    blocks, staged = [ceil_div(product.rows, BLOCK_ROWS) for product in alike], _staged_bytes(format, size)
    room = device.target.shared_per_block
    resident = max(1, min(RESIDENT_BLOCKS[size], room // (staged + LEAST_CODEBOOK_ROOM)))
    copies, codebook_bytes = tiles.shared_codebook(format, min(32 * KIB, room // resident - staged - KIB))
    splits = _splits(batches * sum(blocks) / device.target.multiprocessors, steps, resident)
    direct, written = splits == 1 or isinstance(node, MulMatIndexed), alike
    if not direct:
        written = [Product(weight, scratch(splits * out.shape[0], out.shape[1], F32)) for weight, out in alike]
    product = launch(
        instance("mul_mat/mat_mat.cu", "mat_mat", format, size, copies),
        (sum(blocks), batches, 1 if direct else splits),
        WARPS * WARP,
        *(operands.products(node, written, blocks), batched, operands.routing(node)),
        *(tiles.codebook(device, format), steps),
        # No more blocks than were planned for must fit, or those that start early would crowd some multiprocessors.
        shared=max(codebook_bytes + staged, room // (resident + 1)),
    )
    return [product, *(finish(final.out, sums.out) for final, sums in zip(alike, written, strict=True) if not direct)]


def plan(node: Projection, device: Gpu) -> list[Launch]:
    pairs, k = operands.pairs_of(node), node.x.shape[-1]
    x = Tensor.empty((node.x.size // k, tiles.steps_of(k) * tiles.TILE_WIDTH), F16)
    step, scales = activate(node, device, x)
    launches, pair_of_slot, expert_of_batch = [step], None, None
    if isinstance(node, MulMatIndexed):
        size, batches = _batches(node, device)
        pair_of_slot, expert_of_batch = Tensor.empty((batches * size,), I32), Tensor.empty((batches,), I32)
        sort = instance("mul_mat/sort_pairs.cu", "sort_pairs")
        arguments = pair_of_slot, expert_of_batch, operands.routing(node), pairs, batches, size
        launches.append(launch(sort, 1, SORT_THREADS, *arguments, shared=8 * (node.weights[0].shape[0] + 1)))
    for alike in operands.by_kind(node):
        launches += _multiply(node, alike, device, (x, scales, pair_of_slot, expert_of_batch, pairs))
    return launches


KERNELS = (Kernel("mat_mat", MulMat, gate, plan), Kernel("mat_mat", MulMatIndexed, gate, plan))
