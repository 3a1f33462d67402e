"""Batches of tokens times packed weights, on int8 tensor cores. A mixture of experts is first sorted into batches."""

from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.mul_mat import operands, tiles
from bitlane.backends.kernel import Kernel, Refusal, unless
from bitlane.ops import MulMat, MulMatIndexed
from bitlane.ops.mul_mat import Projection
from bitlane.quants import Packed
from bitlane.tensor import I32, U8, Tensor, ceil_div

MOST_TOKENS = 128
BATCH_SIZES = (8, 16, 32, 64)
TILE_TOKENS, TOKEN_TILE_BYTES, WARP_ROWS = 8, 2304, 32
SUMS_BYTES = 4 * TILE_TOKENS * (WARP_ROWS + 4)  # of each warp
QUANTIZE_WARPS, SORT_THREADS = 8, 1024
AHEAD = 0


def _batches(node: Projection) -> tuple[int, int]:
    """The size of a batch, and how many there can be."""
    pairs = operands.pairs_of(node)
    bins = node.weights[0].shape[0] + 1 if isinstance(node, MulMatIndexed) else 1
    size = next((size for size in BATCH_SIZES if size * bins >= pairs), BATCH_SIZES[-1])
    return size, min(pairs, (pairs + bins * (size - 1)) // size)


def gate(node: Projection, device: Gpu) -> Refusal | None:
    few = isinstance(node, MulMatIndexed) or operands.pairs_of(node) <= MOST_TOKENS
    return (
        unless(operands.is_packed(node), "the weights are dense")
        or unless(few, f"it takes at most {MOST_TOKENS} tokens")
        or unless(_batches(node)[1] <= operands.GRID_Y_LIMIT, "there are too many tokens for one launch")
        or operands.need_aligned_operands(node)
    )


def _team_shape(warp_bands: int, steps: int, most_warps: int, multiprocessors: int) -> tuple[int, int]:
    """The teams in a block and the warps in a team that finish soonest. A team's sums cost about a step."""

    def cost(shape: tuple[int, int]) -> tuple[float, int]:
        teams, splits = shape
        waves = ceil_div(ceil_div(warp_bands, teams), multiprocessors * (most_warps // (teams * splits)))
        return waves * (ceil_div(steps, splits) + 1), -teams

    shapes = [
        (teams, splits)
        for splits in range(1, min(steps, most_warps) + 1)
        for teams in (1, 2, 4, 8)
        if teams * splits <= most_warps
    ]
    return min(shapes, key=cost)


def plan(node: Projection, device: Gpu) -> list[Launch]:
    pairs, steps, (size, batches) = operands.pairs_of(node), tiles.steps_of(node.x.shape[-1]), _batches(node)
    activation, routing = operands.activation(node), operands.routing(node)
    launches, slots, pair_of_slot, expert_of_batch = [], pairs, None, None
    if isinstance(node, MulMatIndexed):
        slots = batches * size
        pair_of_slot, expert_of_batch = Tensor.empty((slots,), I32), Tensor.empty((batches,), I32)
        sort = instance("mul_mat/sort_pairs.cu", "sort_pairs")
        arguments = pair_of_slot, expert_of_batch, routing, pairs, batches, size
        launches.append(launch(sort, 1, SORT_THREADS, *arguments, shared=8 * (node.weights[0].shape[0] + 1)))

    warps = min(steps, QUANTIZE_WARPS)
    runs = min(ceil_div(steps, warps), ceil_div(4 * device.target.multiprocessors, slots))
    x = Tensor.empty((batches * size // TILE_TOKENS, steps, TOKEN_TILE_BYTES), U8)
    squares = Tensor.empty((slots, runs)) if node.norm and node.norm.size == node.x.shape[-1] else None
    quantize = instance("mul_mat/quantize.cu", "quantize_tokens", node.x.dtype)
    launches.append(launch(quantize, (slots, runs), warps * WARP, x, squares, activation, routing, pair_of_slot, steps))

    most_warps = 16 if size <= 16 else 8
    for alike in operands.by_kind(node):
        weight = alike[0].weight
        assert isinstance(weight, Packed)
        copies, codebook_bytes = tiles.shared_codebook(device, weight.format)
        all_teams = batches * sum(ceil_div(product.rows, WARP_ROWS) for product in alike)
        teams, splits = _team_shape(all_teams, steps, most_warps, device.target.multiprocessors)
        blocks = [ceil_div(product.rows, teams * WARP_ROWS) for product in alike]
        launches.append(
            launch(
                instance("mul_mat/mat_mat.cu", "mat_mat", weight.format, copies, size // TILE_TOKENS, most_warps),
                (sum(blocks), batches),
                teams * splits * WARP,
                *(operands.products(node, alike, blocks), activation),
                (x, squares, pair_of_slot, slots, runs if squares else 0),
                *(operands.routing(node, expert_of_batch), tiles.codebook(device, weight.format), steps, splits, AHEAD),
                shared=codebook_bytes + teams * splits * SUMS_BYTES,
            )
        )
    return launches


KERNELS = (Kernel("mat_mat", MulMat, gate, plan), Kernel("mat_mat", MulMatIndexed, gate, plan))
