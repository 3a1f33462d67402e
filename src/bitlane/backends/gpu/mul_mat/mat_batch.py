"""Batches of up to 64 int8 tokens times packed weights. A token gets the bits that mat_vec gives it."""

from bisect import bisect_left
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from bitlane.backends.gpu.device import KIB, WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.mul_mat import int8, operands, sorting, tiles
from bitlane.backends.gpu.mul_mat.operands import Product
from bitlane.backends.kernel import Kernel, Refusal, unless
from bitlane.backends.steps import Argument
from bitlane.ops import MulMat, MulMatIndexed, Operand, Projection
from bitlane.ops.family import Family
from bitlane.quants import BlockFormat
from bitlane.tensor import I32, U8, Tensor, ceil_div

MOST_TOKENS, MOST_PAIRS = 64, 1024  # where speed alone decides
JOIN_THREADS = 128
LEAST_CODEBOOK_ROOM, MOST_CODEBOOK_ROOM = 8 * KIB, 64 * KIB
# Times, as bytes that a block could stream: what a tile takes besides its own bytes, and more for each token; the same
# for sharing panels, with the launch that joins them; and how late a following launch starts.
TILE_COST, TOKEN_COST, JOIN_COST, JOIN_TOKEN_COST, LATE_START_COST = 600, 30, 40 * KIB, 3 * KIB, 112 * KIB
LEAST_EXPERT_STEPS = 8  # of a block's warp


class Block(NamedTuple):
    """The constants of mat_batch.cu."""

    tokens: int
    bands: int
    row_warps: int
    step_warps: int
    depth: int
    registers: int

    @property
    def warps(self) -> int:
        return self.row_warps * self.step_warps

    @property
    def rows(self) -> int:
        """Of a panel."""
        return self.row_warps * self.bands * tiles.TILE_ROWS

    def turns(self, node: Projection) -> int:
        """Of a panel."""
        return ceil_div(tiles.steps_of(node.x.shape[-1]), self.step_warps)

    def turns_of(self, weight: Operand, node: Projection) -> int:
        return ceil_div(weight.shape[-2], self.rows) * self.turns(node)

    def shared_bytes(self, format: BlockFormat) -> int:
        stage = self.step_warps * self.tokens * int8.STEP_BYTES + self.rows
        places = self.depth * self.warps * self.bands * tiles.tile_bytes(format)
        return (self.depth + 1) * stage + places + self.tokens * (4 * (self.rows + 8) + 12)


# For each size of batch, the fastest first.
BLOCKS = {
    8: (Block(8, 4, 4, 2, 2, 168), Block(8, 4, 4, 2, 1, 128), Block(8, 4, 4, 1, 1, 128)),
    16: (Block(16, 4, 4, 2, 2, 168), Block(16, 4, 4, 2, 1, 168), Block(16, 4, 4, 1, 1, 168)),
    32: (Block(32, 4, 4, 2, 1, 216), Block(32, 4, 4, 1, 1, 216)),
    64: (Block(64, 4, 4, 2, 1, 224),),
}
EXPERT_BLOCK, RESIDENT_EXPERT_BLOCKS = Block(8, 4, 4, 1, 1, 128), 4


def _has_a_block_a_turn(node: Projection, size: int, device: Gpu) -> bool:
    """Small weights leave multiprocessors idle, and those may as well take some of the tokens."""
    turns = sum(BLOCKS[size][0].turns_of(weight, node) for weight in node.weights)
    return turns * sorting.most_batches(node, size) <= device.target.multiprocessors


def _block(node: Projection, device: Gpu) -> Block:
    if isinstance(node, MulMatIndexed):
        return EXPERT_BLOCK
    pairs, room = operands.pairs_of(node), device.target.shared_per_block - LEAST_CODEBOOK_ROOM
    enough = next((size for size in BLOCKS if size >= pairs or _has_a_block_a_turn(node, size, device)), max(BLOCKS))
    formats = [alike[0].format for alike in operands.by_kind(node)]
    candidates = (block for size in reversed(BLOCKS) if size <= enough for block in BLOCKS[size])
    return next(block for block in candidates if all(block.shared_bytes(format) <= room for format in formats))


class Work(NamedTuple):
    """Of the launch for one format."""

    turns: tuple[int, ...]  # of each product
    turn_cost: int
    delay: int


@lru_cache(maxsize=256)
def _deal(works: tuple[Work, ...], wave: int, multiple: int) -> tuple[int, list[int]]:
    """The least time in which a wave of blocks does the work, and the turns that a block of each launch takes."""

    def shares(time: int) -> list[int]:
        return [(time - work.delay) // (work.turn_cost * multiple) * multiple for work in works]

    def suffices(time: int) -> bool:
        dealt = zip(works, shares(time), strict=True)
        return min(shares(time)) > 0 and sum(ceil_div(n, share) for work, share in dealt for n in work.turns) <= wave

    time = bisect_left(range(max(work.delay + max(work.turns) * work.turn_cost for work in works)), True, key=suffices)
    return time, shares(time)


def _shares(node: Projection, kinds: Sequence[Sequence[Product]], block: Block, device: Gpu) -> list[int]:
    """Blocks take whole panels, unless sharing them evenly pays for the launch that joins them."""
    turns = block.turns(node)
    if isinstance(node, MulMatIndexed):
        return [turns * ceil_div(LEAST_EXPERT_STEPS, turns)] * len(kinds)
    works = tuple(
        Work(
            tuple(block.turns_of(product.weight, node) for product in alike),
            block.warps * block.bands * (tiles.tile_bytes(alike[0].format) + TILE_COST + TOKEN_COST * block.tokens),
            order * LATE_START_COST,
        )
        for order, alike in enumerate(kinds)
    )
    wave = max(1, device.target.multiprocessors // sorting.most_batches(node, block.tokens))
    groups = [works] if device.target.has_dependent_launch else [(work._replace(delay=0),) for work in works]
    shares = []
    for group in groups:
        (whole_time, whole), (even_time, even) = _deal(group, wave, turns), _deal(group, wave, 1)
        can_join = len(node.weights) <= operands.MOST_PRODUCTS
        shares += even if can_join and even_time + JOIN_COST + JOIN_TOKEN_COST * block.tokens < whole_time else whole
    return shares


def _shared_memory(node: Projection, format: BlockFormat, block: Block, device: Gpu) -> tuple[int, int]:
    """The copies of the codebook, and all the bytes."""
    resident = RESIDENT_EXPERT_BLOCKS if isinstance(node, MulMatIndexed) else 1
    room, own = device.target.shared_per_block // resident - KIB, block.shared_bytes(format)
    copies, codebook_bytes = tiles.shared_codebook(format, min(MOST_CODEBOOK_ROOM, room - own))
    # No more blocks than were planned for must fit, or those that start early would crowd some multiprocessors.
    return copies, max(codebook_bytes + own, device.target.shared_per_block // (resident + 1) + KIB)


def gate(node: Projection, device: Gpu) -> Refusal | None:
    most = MOST_PAIRS if isinstance(node, MulMatIndexed) else MOST_TOKENS
    most = operands.GRID_Y_LIMIT if node.family is Family.DECODE else most
    return (
        int8.need_tiles(node)
        or unless(device.target.has_mma, "it needs int8 tensor cores")
        or unless(operands.pairs_of(node) <= most, f"it takes at most {most} rows of x")
        or operands.need_aligned_operands(node)
    )


def plan(node: Projection, device: Gpu) -> list[Launch]:
    block, pairs, steps = _block(node, device), operands.pairs_of(node), tiles.steps_of(node.x.shape[-1])
    count, turns = sorting.most_batches(node, block.tokens), block.turns(node)
    activation, routing = operands.activation(node), operands.routing(node)
    launches, slots = sorting.sort_pairs(node, block.tokens)
    x, measures = (Tensor.empty((count * block.tokens * steps, size), U8) for size in (int8.STEP_BYTES, 8))
    batches = x, measures, *slots, pairs, block.tokens, steps
    launches.append(int8.quantize("quantize_batches", node, pairs, batches, activation, routing))

    kinds = operands.largest_first(node)
    shares = _shares(node, kinds, block, device)
    blocks = [
        [ceil_div(block.turns_of(product.weight, node), share) for product in alike]
        for alike, share in zip(kinds, shares, strict=True)
    ]
    joins = any(share % turns for share in shares)
    gains = Tensor.empty((sum(map(sum, blocks)), 2, pairs, block.rows), I32) if joins else None

    def partials(first_block: int) -> Argument:
        return gains and gains[first_block:], pairs, block.rows

    for index, (alike, share) in enumerate(zip(kinds, shares, strict=True)):
        format = alike[0].format
        copies, shared = _shared_memory(node, format, block, device)
        launches.append(
            launch(
                instance("mul_mat/mat_batch.cu", "mat_batch", format, copies, *block),
                (sum(blocks[index]), count),
                block.warps * WARP,
                *(index > 0, share, operands.products(node, alike, blocks[index]), batches),
                *(
                    partials(sum(map(sum, blocks[:index]))),
                    routing,
                    operands.norm(node),
                    tiles.codebook(device, format),
                ),
                shared=shared,
            )
        )
    if joins:
        products = [product for alike in kinds for product in alike]
        each = [share for alike, share in zip(kinds, shares, strict=True) for _ in alike]
        launches.append(
            launch(
                instance("mul_mat/join_panels.cu", "join_panels"),
                (ceil_div(max(product.rows for product in products), 8 * JOIN_THREADS), pairs, len(products)),
                JOIN_THREADS,
                operands.products(node, products, [n for of_kind in blocks for n in of_kind]),
                (turns, *each, *[0] * (operands.MOST_PRODUCTS - len(each))),
                *(batches, partials(0), operands.norm(node)),
            )
        )
    return launches


KERNELS = (Kernel("mat_batch", MulMat, gate, plan), Kernel("mat_batch", MulMatIndexed, gate, plan))
