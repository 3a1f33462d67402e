"""Up to eight tokens, or the first pairs of a mixture of experts, times packed weights."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from bitlane.backends.gpu.device import KIB, WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.mul_mat import operands, tiles
from bitlane.backends.gpu.mul_mat.operands import Product
from bitlane.backends.kernel import Kernel, Refusal, unless
from bitlane.ops import MulMat, MulMatIndexed, Projection
from bitlane.tensor import U8, Tensor, ceil_div, round_up

MOST_TOKENS, MOST_PAIRS = 8, 64
WARPS, MOST_DEPTH, QUANTIZE_WARPS = 16, 3, 4
MOST_BANDS = 64  # of a block, to bound its partial sums
TOKEN_STEP_BYTES = 304
# Every block reads the activation from L2. Past this size, a launch that shrinks it to int8 first is faster.
MOST_FUSED_BYTES = 40 * KIB
# Times, as bytes that a block could stream: what a tile takes besides its own, and how late a following launch starts.
TILE_COST, LATE_START_COST = 600, 112 * KIB


class Part(NamedTuple):
    """The launch for the weights of one format."""

    alike: Sequence[Product]
    blocks: Sequence[int]  # for each product
    copies: int  # of the codebook
    depth: int  # tiles in a warp's ring
    slots: int  # for partial sums
    shared: int


def _tokens(node: Projection) -> int:
    """That each block multiplies."""
    return 1 if isinstance(node, MulMatIndexed) else operands.pairs_of(node)


def _token_bytes(node: Projection) -> int:
    """Neighbouring tokens start 16 banks apart."""
    return round_up(tiles.steps_of(node.x.shape[-1]) * TOKEN_STEP_BYTES - 64, 128) + 64


@lru_cache(maxsize=256)
def _deal(bands: tuple[int, ...], band_costs: tuple[int, ...], delays: tuple[int, ...], wave: int) -> tuple[int, ...]:
    """Whole waves of blocks, dealt among products so that the slowest block finishes soonest."""
    blocks = [ceil_div(count, MOST_BANDS) for count in bands]

    def cost(index: int) -> int:
        each = ceil_div(bands[index], blocks[index])
        return each * band_costs[index] + delays[index] if each > 1 else 0

    for _ in range(-sum(blocks) % wave):
        slowest = max(range(len(bands)), key=cost)
        blocks[slowest] += cost(slowest) > 0
    return tuple(blocks)


def _blocks(kinds: Sequence[Sequence[Product]], wave: int) -> list[list[int]]:
    """For launches that run side by side, each a little later than the one before."""
    steps = tiles.steps_of(kinds[0][0].weight.shape[-1])
    costs = [
        (tiles.bands_of(product.rows), steps * (tiles.tile_bytes(product.format) + TILE_COST), order * LATE_START_COST)
        for order, alike in enumerate(kinds)
        for product in alike
    ]
    dealt = iter(_deal(*zip(*costs, strict=True), wave))
    return [[next(dealt) for _ in alike] for alike in kinds]


def _parts(node: Projection, device: Gpu) -> list[Part]:
    """Where they can, the launches run side by side on multiprocessors of their own. The largest starts first."""
    tokens, shared_per_block = _tokens(node), device.target.shared_per_block
    kinds = sorted(operands.by_kind(node), key=lambda alike: -sum(product.weight.nbytes for product in alike))
    wave = max(1, device.target.multiprocessors * tokens // operands.pairs_of(node))
    together = device.target.has_dependent_launch
    dealt = _blocks(kinds, wave) if together else [_blocks([alike], wave)[0] for alike in kinds]
    room = shared_per_block * (5 if tokens <= 4 else 3) // 8  # the rest is for x
    parts = []
    for alike, blocks in zip(kinds, dealt, strict=True):
        copies, codebook_bytes = tiles.shared_codebook(alike[0].format, room // 2)
        place = WARPS * tiles.tile_bytes(alike[0].format)
        depth = max(1, min(MOST_DEPTH, (room - codebook_bytes) // place))
        bands = (ceil_div(tiles.bands_of(product.rows), count) for product, count in zip(alike, blocks, strict=True))
        slots = max(bands) + WARPS
        shared = codebook_bytes + depth * place + tokens * (_token_bytes(node) + 4 * slots * tiles.TILE_ROWS)
        # Blocks that start early go wherever there is room, and two on one multiprocessor would take twice as long.
        parts.append(Part(alike, blocks, copies, depth, slots, max(shared, shared_per_block // 2 + KIB)))
    return parts


def gate(node: Projection, device: Gpu) -> Refusal | None:
    most, room = MOST_PAIRS if isinstance(node, MulMatIndexed) else MOST_TOKENS, device.target.shared_per_block
    return (
        unless(operands.is_packed(node), "the weights are dense")
        or unless(operands.pairs_of(node) <= most, f"it takes at most {most} rows of x")
        or unless(all(part.shared <= room for part in _parts(node, device)), "x does not fit in shared memory")
        or operands.need_aligned_operands(node)
    )


def plan(node: Projection, device: Gpu) -> list[Launch]:
    k, tokens, token_bytes = node.x.shape[-1], _tokens(node), _token_bytes(node)
    activation, steps, launches, quantized = operands.activation(node), tiles.steps_of(k), [], None
    if tokens * k * node.x.itemsize * (2 if node.gate else 1) > MOST_FUSED_BYTES:
        quantized = Tensor.empty((node.x.size // k, token_bytes), U8)
        kernel, grid = instance("mul_mat/quantize.cu", "quantize_steps", node.x.dtype), ceil_div(steps, QUANTIZE_WARPS)
        arguments = quantized, token_bytes, activation, steps
        launches.append(launch(kernel, (grid, node.x.size // k), QUANTIZE_WARPS * WARP, *arguments))
    capacity = round_up(tokens, 2) if tokens > 1 else 1
    for index, (alike, blocks, copies, depth, slots, shared) in enumerate(_parts(node, device)):
        format = alike[0].format
        launches.append(
            launch(
                instance("mul_mat/mat_vec.cu", "mat_vec", format, node.x.dtype, capacity, copies, WARPS, depth),
                (sum(blocks), operands.pairs_of(node) // tokens),
                WARPS * WARP,
                *(index > 0, steps, tiles.codebook(device, format), operands.routing(node)),
                *(operands.products(node, alike, blocks), activation, quantized, tokens, token_bytes, slots),
                shared=shared,
            )
        )
    return launches


KERNELS = (Kernel("mat_vec", MulMat, gate, plan), Kernel("mat_vec", MulMatIndexed, gate, plan))
