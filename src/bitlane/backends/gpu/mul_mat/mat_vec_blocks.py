"""How mat_vec divides a node among blocks, and what each keeps in shared memory."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from bitlane import quants
from bitlane.backends.gpu.device import KIB, Gpu
from bitlane.backends.gpu.mul_mat import int8, operands, tiles
from bitlane.backends.gpu.mul_mat.operands import Product
from bitlane.ops import Projection, RoutedAndShared
from bitlane.quants import BlockFormat
from bitlane.tensor import ceil_div, round_up

WARPS = 16
# A block takes so many bands, or with one token as many as leave each this much of its shared memory.
MOST_BANDS, SHARED_A_BAND = 64, 896
# Every block reads the activation from L2. Past this size, a launch that shrinks it to int8 first is faster.
# Where warps load several steps ahead, it may be twice as large.
MOST_FUSED_BYTES, MOST_AHEAD = 40 * KIB, 4
SPARE_SHARED = 4 * KIB  # so that the launch which quantizes can start beside the one before it
# Times, as bytes that a block could stream: what a tile takes besides its own, and how late a following launch starts.
TILE_COST, LATE_START_COST = 600, 112 * KIB
TOKENS_A_PASS = 8  # so many take about as long again as their weights


class Part(NamedTuple):
    """The blocks for the weights of one format."""

    alike: Sequence[Product]
    blocks: Sequence[int]  # for each product
    copies: int  # of the codebook
    ring: tuple[int, int]  # a warp's early places for tiles, and its late ones
    shared: int


class Division(NamedTuple):
    parts: list[Part]  # the largest first
    has_rider: bool  # the last part shares the launch of the first
    most_rows: int  # of any block, padded


def token_bytes(node: Projection) -> int:
    """Neighbouring tokens start 16 banks apart."""
    return round_up(tiles.steps_of(node.x.shape[-1]) * int8.STEP_BYTES - 64, 128) + 64


def _may_load_ahead(node: Projection, tokens: int) -> bool:
    return tokens == 1 and not node.gate


def quantizes_apart(node: Projection, tokens: int) -> bool:
    nbytes = tokens * node.x.shape[-1] * node.x.itemsize * (2 if node.gate else 1)
    return nbytes > MOST_FUSED_BYTES * (2 if _may_load_ahead(node, tokens) else 1)


def ahead(node: Projection, tokens: int) -> int:
    """The steps of x that a warp loads at once."""
    if not _may_load_ahead(node, tokens) or quantizes_apart(node, tokens):
        return 1
    each = ceil_div(tiles.steps_of(node.x.shape[-1]), WARPS)
    return MOST_AHEAD if each > 2 else max(1, each)


def _best_ring(node: Projection, tokens: int, format: BlockFormat, device: Gpu) -> tuple[int, int]:
    """Late places keep memory busy while a long x arrives. They pay only if the arithmetic can then catch up."""
    waits = quantizes_apart(node, tokens) or ahead(node, tokens) == MOST_AHEAD
    may_top_up = waits and device.target.has_dependent_launch
    if tokens > 4:
        return 2, int(may_top_up and format.name == "Q8_0")
    if not may_top_up:
        return 3, 0
    return (3, 1) if tokens > 1 else (2, 2) if format.family in (quants.Family.GRID, quants.Family.SHIFTED) else (3, 2)


@lru_cache(maxsize=256)
def _deal(
    bands: tuple[int, ...], band_costs: tuple[int, ...], delays: tuple[int, ...], wave: int, most_bands: int
) -> tuple[int, ...]:
    """Whole waves of blocks, dealt among products so that the slowest block finishes soonest."""
    blocks = [ceil_div(count, most_bands) for count in bands]

    def cost(index: int) -> int:
        each = ceil_div(bands[index], blocks[index])
        return each * band_costs[index] + delays[index] if each > 1 else 0

    for _ in range(-sum(blocks) % wave):
        slowest = max(range(len(bands)), key=cost)
        blocks[slowest] += cost(slowest) > 0
    return tuple(blocks)


def _blocks(kinds: Sequence[Sequence[Product]], delays: Sequence[int], wave: int, most_bands: int) -> list[list[int]]:
    """For kinds that run side by side, each after its delay."""
    steps = tiles.steps_of(kinds[0][0].weight.shape[-1])
    costs = [
        (tiles.bands_of(product.rows), steps * (tiles.tile_bytes(product.format) + TILE_COST), delay)
        for alike, delay in zip(kinds, delays, strict=True)
        for product in alike
    ]
    dealt = iter(_deal(*zip(*costs, strict=True), wave, most_bands))
    return [[next(dealt) for _ in alike] for alike in kinds]


def blocks_a_pair(node: RoutedAndShared, device: Gpu) -> int:
    """The shared expert gets the multiprocessors that these leave. It is 0 if a launch of its own would be faster."""
    pairs, everyone = operands.pairs_of(node.routed), device.target.multiprocessors
    expert, shared = (sum(operands.strides_of(weight)[1] for weight in part.weights) for part in node.parts)
    shared *= 1 + operands.pairs_of(node.shared) // TOKENS_A_PASS
    times = {
        each: max(expert / each, shared / (everyone - each * pairs)) for each in range(1, ceil_div(everyone, pairs))
    }
    times[0] = expert / max(1, everyone // pairs) + shared / everyone + LATE_START_COST
    return min(times, key=times.__getitem__)


def divide(node: Projection, tokens: int, device: Gpu, wave: int = 0) -> Division:
    """Where they can, the launches run side by side on multiprocessors of their own. The largest starts first.

    A batch gets `wave` multiprocessors, or else its share of all.
    """
    shared_per_block, kinds = device.target.shared_per_block, operands.largest_first(node)
    wave = wave or max(1, device.target.multiprocessors * tokens // operands.pairs_of(node))
    most_bands = max(MOST_BANDS, shared_per_block // SHARED_A_BAND * (tokens == 1))
    delays = [order * LATE_START_COST for order in range(len(kinds))]
    has_rider = operands.pairs_of(node) == 1 and len(kinds) > 1 and kinds[-1][0].format.name == "Q8_0"
    delays[-1] *= not has_rider
    if device.target.has_dependent_launch:
        dealt = _blocks(kinds, delays, wave, most_bands)
    else:
        dealt = [_blocks([alike], [0], wave, most_bands)[0] for alike in kinds]
    pairs = (pair for alike, blocks in zip(kinds, dealt, strict=True) for pair in zip(alike, blocks, strict=True))
    bands = max(ceil_div(tiles.bands_of(product.rows), count) for product, count in pairs)
    most_rows = round_up(bands * tiles.TILE_ROWS - 8, 32) + 8
    room = shared_per_block * (5 if tokens <= 4 else 3) // 8  # the rest is for x
    parts = []
    for alike, blocks in zip(kinds, dealt, strict=True):
        format = alike[0].format
        copies, codebook_bytes = tiles.shared_codebook(format, room // 2)
        place, (early, late) = WARPS * tiles.tile_bytes(format), _best_ring(node, tokens, format, device)
        early = max(1, min(early, (room - codebook_bytes) // place))
        shared = codebook_bytes + early * place + tokens * token_bytes(node) + 4 * (16 + (tokens + 1) * most_rows)
        late = max(0, min(late, (shared_per_block - SPARE_SHARED - shared) // place))
        # Blocks that start early go wherever there is room, and two on one multiprocessor would take twice as long.
        shared = max(shared + late * place, shared_per_block // 2 + KIB)
        parts.append(Part(alike, blocks, copies, (early, late), shared))
    return Division(parts, has_rider, most_rows)
