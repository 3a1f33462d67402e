"""A few tokens, or the first pairs of a mixture of experts, times packed weights."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import zip_longest
from typing import NamedTuple

from bitlane import quants
from bitlane.backends.gpu import lookahead
from bitlane.backends.gpu.device import KIB, WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.conv import chain_kernel, chained
from bitlane.backends.gpu.mul_mat import int8, operands, tiles
from bitlane.backends.gpu.mul_mat.operands import Product
from bitlane.backends.kernel import Kernel, Refusal, unless
from bitlane.backends.steps import Argument
from bitlane.ops import ConvUpdate, MulMat, MulMatIndexed, Operand, Projection
from bitlane.ops.family import Family
from bitlane.quants import BlockFormat
from bitlane.tensor import U8, Tensor, ceil_div, round_up

MOST_TOKENS, MOST_Q8_TOKENS, MOST_PAIRS = 8, 16, 128
WARPS = 16
# A block takes so many bands, or with one token as many as leave each this much of its shared memory.
MOST_BANDS, SHARED_A_BAND = 64, 896
# Every block reads the activation from L2. Past this size, a launch that shrinks it to int8 first is faster.
# Where warps load several steps ahead, it may be twice as large.
MOST_FUSED_BYTES, MOST_AHEAD = 40 * KIB, 4
SPARE_SHARED = 4 * KIB  # so that the launch which quantizes can start beside the one before it
# Times, as bytes that a block could stream: what a tile takes besides its own, and how late a following launch starts.
TILE_COST, LATE_START_COST = 600, 112 * KIB


class Part(NamedTuple):
    """The blocks for the weights of one format."""

    alike: Sequence[Product]
    blocks: Sequence[int]  # for each product
    copies: int  # of the codebook
    ring: tuple[int, int]  # a warp's early places for tiles, and its late ones
    shared: int


class Division(NamedTuple):
    parts: list[Part]  # the largest first
    has_riders: bool  # the last part shares the launch of the first
    most_rows: int  # of any block, padded


def _token_bytes(node: Projection) -> int:
    """Neighbouring tokens start 16 banks apart."""
    return round_up(tiles.steps_of(node.x.shape[-1]) * int8.STEP_BYTES - 64, 128) + 64


def _is_plain(format: BlockFormat) -> bool:
    """With no codebook and no scales within a block, it takes little arithmetic."""
    return format.family is quants.Family.LINEAR and format.block_weights < tiles.TILE_WIDTH


def _most_tokens(node: Projection, device: Gpu) -> int:
    """Q8_0 has bytes enough to hide the arithmetic of twice as many."""
    is_q8 = all(alike[0].format.name == "Q8_0" for alike in operands.by_kind(node))
    return MOST_Q8_TOKENS if is_q8 and device.target.has_warpgroups else MOST_TOKENS


def _may_load_ahead(node: Projection, tokens: int) -> bool:
    return tokens == 1 and not node.gate


def _quantizes_apart(node: Projection, tokens: int) -> bool:
    nbytes = tokens * node.x.shape[-1] * node.x.itemsize * (2 if node.gate else 1)
    return nbytes > MOST_FUSED_BYTES * (2 if _may_load_ahead(node, tokens) else 1)


def _ahead(node: Projection, tokens: int) -> int:
    """The steps of x that a warp loads at once."""
    if not _may_load_ahead(node, tokens) or _quantizes_apart(node, tokens):
        return 1
    each = ceil_div(tiles.steps_of(node.x.shape[-1]), WARPS)
    return MOST_AHEAD if each > 2 else max(1, each)


def _best_ring(node: Projection, tokens: int, format: BlockFormat, device: Gpu) -> tuple[int, int]:
    """Late places keep memory busy while a long x arrives. They pay only if the arithmetic can then catch up."""
    waits = _quantizes_apart(node, tokens) or _ahead(node, tokens) == MOST_AHEAD
    catches_up = tokens <= 4 or _is_plain(format)
    if not (waits and catches_up and device.target.has_dependent_launch):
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


def _divide(node: Projection, tokens: int, device: Gpu) -> Division:
    """Where they can, the launches run side by side on multiprocessors of their own. The largest starts first."""
    shared_per_block, kinds = device.target.shared_per_block, operands.largest_first(node)
    wave = max(1, device.target.multiprocessors * tokens // operands.pairs_of(node))
    most_bands = max(MOST_BANDS, shared_per_block // SHARED_A_BAND * (tokens == 1))
    delays = [order * LATE_START_COST for order in range(len(kinds))]
    has_riders = tokens == 1 and len(kinds) > 1 and kinds[-1][0].format.name == "Q8_0"
    delays[-1] *= not has_riders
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
        shared = codebook_bytes + early * place + tokens * _token_bytes(node) + 4 * (16 + (tokens + 1) * most_rows)
        late = max(0, min(late, (shared_per_block - SPARE_SHARED - shared) // place))
        # Blocks that start early go wherever there is room, and two on one multiprocessor would take twice as long.
        shared = max(shared + late * place, shared_per_block // 2 + KIB)
        parts.append(Part(alike, blocks, copies, (early, late), shared))
    return Division(parts, has_riders, most_rows)


def _batch(node: Projection, device: Gpu) -> int:
    """The most tokens that a block can take, of the counts that make whole batches; 0 if not even one fits."""
    pairs = 1 if isinstance(node, MulMatIndexed) else operands.pairs_of(node)
    for tokens in range(min(pairs, _most_tokens(node, device)), 0, -1):
        parts = _divide(node, tokens, device).parts
        if pairs % tokens == 0 and all(part.shared <= device.target.shared_per_block for part in parts):
            return tokens
    return 0


def gate(node: Projection, device: Gpu) -> Refusal | None:
    if refusal := int8.need_tiles(node):
        return refusal
    pairs, routed = operands.pairs_of(node), isinstance(node, MulMatIndexed)
    # Without mat_batch, a reply's rows go in several batches, as no other kernel would give them the same bits.
    alone = node.family is Family.DECODE and not device.target.has_mma
    most = operands.GRID_Y_LIMIT if alone else MOST_PAIRS if routed else _most_tokens(node, device)
    return (
        unless(pairs <= most, f"it takes at most {most} rows of x")
        or unless(_batch(node, device) >= (1 if alone or routed else pairs), "x does not fit in shared memory")
        or operands.need_aligned_operands(node)
    )


def _riders(node: Projection, rider: Part | None, first_block: int) -> tuple[str, Argument]:
    """Their type in C++, and their argument."""
    if not rider:
        return "NoRiders", (0,)
    cut = tiles.cut_bytes(rider.alike[0].format, node.x.shape[-1])
    return f"Riders<{cut}, {rider.ring[0]}>", operands.products(node, rider.alike, rider.blocks, first_block)


def _streaming(step: Launch, node: Projection, weight: Operand) -> lookahead.Streaming:
    ids, (_, matrix_bytes) = node.ids if isinstance(node, MulMatIndexed) else None, operands.strides_of(weight)
    return lookahead.Streaming(**vars(step), weight=weight, matrix_bytes=matrix_bytes, ids=ids)


def plan(node: Projection, device: Gpu, conv: ConvUpdate | None = None) -> list[Launch]:
    k, tokens, token_bytes = node.x.shape[-1], _batch(node, device), _token_bytes(node)
    activation, steps, launches, quantized = operands.activation(node), tiles.steps_of(k), [], None
    if _quantizes_apart(node, tokens):
        quantized = Tensor.empty((node.x.size // k, token_bytes), U8)
        arguments = quantized, token_bytes, activation, steps
        launches.append(int8.quantize("quantize_steps", node, node.x.size // k, *arguments))
    (parts, has_riders, most_rows), chain = _divide(node, tokens, device), chained(conv)
    riding = parts.pop() if has_riders else None
    capacity, shape = round_up(tokens, 2) if tokens > 1 else 1, (steps, tokens, token_bytes, most_rows)
    for index, (part, rider) in enumerate(zip_longest(parts, [riding])):
        format, aboard = part.alike[0].format, [*filter(None, (part, rider))]
        riders_type, riders = _riders(node, rider, sum(part.blocks))
        constants = format, tiles.cut_bytes(format, k), node.x.dtype, capacity, part.copies, WARPS, *part.ring
        step = launch(
            instance("mul_mat/mat_vec.cu", "mat_vec", *constants, _ahead(node, tokens), chain.type, riders_type),
            (sum(sum(each.blocks) for each in aboard), operands.pairs_of(node) // tokens),
            WARPS * WARP,
            *(index > 0, shape, tiles.codebook(device, format), operands.routing(node)),
            *(operands.products(node, part.alike, part.blocks), riders, activation, quantized),
            *(chain.argument, *lookahead.ALONE),
            shared=max(each.shared for each in aboard),
        )
        launches.append(_streaming(step, node, part.alike[0].weight) if tokens == 1 and index == 0 else step)
    return launches


KERNELS = (
    Kernel("mat_vec", MulMat, gate, plan),
    Kernel("mat_vec", MulMatIndexed, gate, plan),
    chain_kernel("mat_vec", MulMat, gate, plan),
)
