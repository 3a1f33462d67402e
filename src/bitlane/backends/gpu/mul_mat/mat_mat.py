"""Batches of tokens times packed weights, on f16 tensor cores. A mixture of experts is first sorted into batches."""

from bitlane.backends.gpu.device import KIB, WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.mul_mat import operands, tiles
from bitlane.backends.gpu.mul_mat.activate import activate
from bitlane.backends.kernel import Kernel, Refusal, unless
from bitlane.ops import MulMat, MulMatIndexed, Projection
from bitlane.quants import BlockFormat
from bitlane.tensor import F16, I32, Tensor, ceil_div

MOST_TOKENS = 128
BATCH_SIZES = (16, 32, 64)
WARPS, BLOCK_ROWS, SORT_THREADS = 4, 128, 1024
LEAST_CODEBOOK_ROOM, MOST_SPLITS = 8 * KIB, 16
SLACK = 1.5  # a batch holds this many times the pairs of an average expert


def _staged_bytes(format: BlockFormat, size: int) -> int:
    """Of mat_mat.cu's Staged."""
    return size * (4 * tiles.TILE_WIDTH + 8) + BLOCK_ROWS // tiles.TILE_ROWS * tiles.tile_bytes(format) + 16


def _batches(node: Projection, device: Gpu) -> tuple[int, int]:
    """The size of a batch, and how many there can be."""
    formats, pairs = [alike[0].format for alike in operands.by_kind(node)], operands.pairs_of(node)
    room = device.target.shared_per_block - LEAST_CODEBOOK_ROOM
    worthwhile = BATCH_SIZES if device.target.has_mma else BATCH_SIZES[:1]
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
        unless(operands.is_packed(node), "the weights are dense")
        or unless(routed or device.target.has_mma, "on this GPU, only BLAS uses the tensor cores")
        or unless(routed or operands.pairs_of(node) <= MOST_TOKENS, f"it takes at most {MOST_TOKENS} tokens")
        or unless(_batches(node, device)[1] <= operands.GRID_Y_LIMIT, "there are too many tokens for one launch")
        or operands.need_operands(node)
    )


def plan(node: Projection, device: Gpu) -> list[Launch]:
    pairs, steps, (size, batches) = operands.pairs_of(node), tiles.steps_of(node.x.shape[-1]), _batches(node, device)
    kinds, routing = list(operands.by_kind(node)), operands.routing(node)
    blocks = [[ceil_div(product.rows, BLOCK_ROWS) for product in alike] for alike in kinds]
    arrivals = Tensor.empty((len(kinds), batches * max(map(sum, blocks))), I32)
    x = Tensor.empty((node.x.size // node.x.shape[-1], steps * tiles.TILE_WIDTH), F16)
    step, scales = activate(node, device, x, arrivals)
    launches, pair_of_slot, expert_of_batch = [step], None, None
    if isinstance(node, MulMatIndexed):
        pair_of_slot, expert_of_batch = Tensor.empty((batches * size,), I32), Tensor.empty((batches,), I32)
        sort = instance("mul_mat/sort_pairs.cu", "sort_pairs")
        arguments = pair_of_slot, expert_of_batch, routing, pairs, batches, size
        launches.append(launch(sort, 1, SORT_THREADS, *arguments, shared=8 * (node.weights[0].shape[0] + 1)))

    for index, alike in enumerate(kinds):
        format, count = alike[0].format, batches * sum(blocks[index])
        staged = _staged_bytes(format, size)
        resident = max(1, min(2 if size > 32 else 3, device.target.shared_per_block // (staged + LEAST_CODEBOOK_ROOM)))
        copies, codebook_bytes = tiles.shared_codebook(
            format, min(32 * KIB, device.target.shared_per_block // resident - staged - KIB)
        )
        splits = max(1, min(steps, MOST_SPLITS, resident * device.target.multiprocessors // count))
        shares = Tensor.empty((count, splits, size, BLOCK_ROWS)) if splits > 1 else None
        launches.append(
            launch(
                instance("mul_mat/mat_mat.cu", "mat_mat", format, size, copies),
                (sum(blocks[index]), batches, splits),
                WARPS * WARP,
                *(operands.products(node, alike, blocks[index]), (x, scales, pair_of_slot, expert_of_batch, pairs)),
                *(routing, (shares, arrivals[index]), tiles.codebook(device, format), steps),
                shared=codebook_bytes + staged,
            )
        )
    return launches


KERNELS = (Kernel("mat_mat", MulMat, gate, plan), Kernel("mat_mat", MulMatIndexed, gate, plan))
