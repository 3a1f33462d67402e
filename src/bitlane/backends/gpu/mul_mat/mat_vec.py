"""Up to eight tokens, or the first pairs of a mixture of experts, times packed weights."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from bitlane.backends.gpu.device import KIB, WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.mul_mat import operands, tiles
from bitlane.backends.gpu.mul_mat.operands import Product
from bitlane.backends.kernel import Kernel, Refusal, unless
from bitlane.ops import MulMat, MulMatIndexed, Projection
from bitlane.quants import BlockFormat, Family
from bitlane.tensor import U8, Tensor, ceil_div, round_up

MOST_TOKENS, MOST_PAIRS = 8, 64
WARPS, QUANTIZE_WARPS = 16, 4
MOST_BANDS = 64  # of a block, to bound its partial sums
TOKEN_STEP_BYTES = 304
# Every block reads the activation from L2. Past this size, a launch that shrinks it to int8 first is faster.
# Where warps load several steps ahead, it may be twice as large.
MOST_FUSED_BYTES, MOST_AHEAD = 40 * KIB, 4
SPARE_SHARED = 4 * KIB  # so that the launch which quantizes can start beside the one before it
# Times, as bytes that a block could stream: what a tile takes besides its own, and how late a following launch starts.
TILE_COST, LATE_START_COST = 600, 112 * KIB


class Part(NamedTuple):
    """The launch for the weights of one format."""

    alike: Sequence[Product]
    blocks: Sequence[int]  # for each product
    copies: int  # of the codebook
    ring: tuple[int, int]  # a warp's early places for tiles, and its late ones
    slots: int  # for partial sums
    shared: int


def _tokens(node: Projection) -> int:
    """That each block multiplies."""
    return 1 if isinstance(node, MulMatIndexed) else operands.pairs_of(node)


def _token_bytes(node: Projection) -> int:
    """Neighbouring tokens start 16 banks apart."""
    return round_up(tiles.steps_of(node.x.shape[-1]) * TOKEN_STEP_BYTES - 64, 128) + 64


def _may_load_ahead(node: Projection) -> bool:
    return _tokens(node) == 1 and not node.gate


def _quantizes_apart(node: Projection) -> bool:
    nbytes = _tokens(node) * node.x.shape[-1] * node.x.itemsize * (2 if node.gate else 1)
    return nbytes > MOST_FUSED_BYTES * (2 if _may_load_ahead(node) else 1)


def _ahead(node: Projection) -> int:
    """The steps of x that a warp loads at once."""
    if not _may_load_ahead(node) or _quantizes_apart(node):
        return 1
    each = ceil_div(tiles.steps_of(node.x.shape[-1]), WARPS)
    return MOST_AHEAD if each > 2 else max(1, each)


def _best_ring(node: Projection, format: BlockFormat, device: Gpu) -> tuple[int, int]:
    """Late places keep memory busy while a long x arrives. They pay only if the arithmetic can then catch up."""
    tokens = _tokens(node)
    waits = _quantizes_apart(node) or _ahead(node) == MOST_AHEAD
    catches_up = tokens <= 4 or (format.family is Family.LINEAR and format.block_weights < tiles.TILE_WIDTH)
    if not (waits and catches_up and device.target.has_dependent_launch):
        return 3, 0
    return (3, 1) if tokens > 1 else (2, 2) if format.family in (Family.GRID, Family.SHIFTED) else (3, 2)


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
        format = alike[0].format
        copies, codebook_bytes = tiles.shared_codebook(format, room // 2)
        place, (early, late) = WARPS * tiles.tile_bytes(format), _best_ring(node, format, device)
        early = max(1, min(early, (room - codebook_bytes) // place))
        bands = (ceil_div(tiles.bands_of(product.rows), count) for product, count in zip(alike, blocks, strict=True))
        slots = max(bands) + WARPS
        shared = codebook_bytes + early * place + tokens * (_token_bytes(node) + 4 * slots * tiles.TILE_ROWS)
        late = max(0, min(late, (shared_per_block - SPARE_SHARED - shared) // place))
        # Blocks that start early go wherever there is room, and two on one multiprocessor would take twice as long.
        shared = max(shared + late * place, shared_per_block // 2 + KIB)
        parts.append(Part(alike, blocks, copies, (early, late), slots, shared))
    return parts


def gate(node: Projection, device: Gpu) -> Refusal | None:
    most, room = MOST_PAIRS if isinstance(node, MulMatIndexed) else MOST_TOKENS, device.target.shared_per_block
    return (
        unless(operands.is_tiled(node), "the weights are dense")
        or unless(operands.pairs_of(node) <= most, f"it takes at most {most} rows of x")
        or unless(all(part.shared <= room for part in _parts(node, device)), "x does not fit in shared memory")
        or operands.need_aligned_operands(node)
    )


def plan(node: Projection, device: Gpu) -> list[Launch]:
    k, tokens, token_bytes = node.x.shape[-1], _tokens(node), _token_bytes(node)
    activation, steps, launches, quantized = operands.activation(node), tiles.steps_of(k), [], None
    if _quantizes_apart(node):
        quantized = Tensor.empty((node.x.size // k, token_bytes), U8)
        kernel, grid = instance("mul_mat/quantize.cu", "quantize_steps", node.x.dtype), ceil_div(steps, QUANTIZE_WARPS)
        arguments = quantized, token_bytes, activation, steps
        launches.append(launch(kernel, (grid, node.x.size // k), QUANTIZE_WARPS * WARP, *arguments))
    capacity = round_up(tokens, 2) if tokens > 1 else 1
    for index, (alike, blocks, copies, ring, slots, shared) in enumerate(_parts(node, device)):
        format = alike[0].format
        constants = format, node.x.dtype, capacity, copies, WARPS, *ring, _ahead(node)
        launches.append(
            launch(
                instance("mul_mat/mat_vec.cu", "mat_vec", *constants),
                (sum(blocks), operands.pairs_of(node) // tokens),
                WARPS * WARP,
                *(index > 0, steps, tiles.codebook(device, format), operands.routing(node)),
                *(operands.products(node, alike, blocks), activation, quantized, tokens, token_bytes, slots),
                shared=shared,
            )
        )
    return launches


KERNELS = (Kernel("mat_vec", MulMat, gate, plan), Kernel("mat_vec", MulMatIndexed, gate, plan))
