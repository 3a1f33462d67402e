"""Prompts: many tokens times weights of any type, on f16 tensor cores. Experts' pairs are first sorted into batches."""

from collections.abc import Sequence
from typing import NamedTuple

from bitlane.backends.gpu.device import KIB, WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.mul_mat import operands, sorting, tiles
from bitlane.backends.gpu.mul_mat.operands import Product
from bitlane.backends.kernel import Kernel, Refusal, need_rows, unless
from bitlane.backends.steps import Argument
from bitlane.ops import Family, MulMat, MulMatIndexed, Operand, Projection
from bitlane.quants import Packed, is_quantized
from bitlane.tensor import F16, Tensor, ceil_div, round_up

MOST_TOKENS = 256  # where speed alone decides, on a GPU whose BLAS is faster beyond
MOST_K = 1 << 16  # what a block of narrow_rows holds
# For rows of up to so many steps, those of a warp of narrow_rows. Two blocks of 16 warps fit together, and 6 spill.
NARROW_SHARES = (32, 2), (64, 4), (80, 5), (128, 4), (256, 8)
LEAST_CODEBOOK_ROOM, MOST_CODEBOOK_ROOM, SHARED_ALIGNMENT = 8 * KIB, 32 * KIB, KIB
BARRIER_BYTES = 128
# Cycles, fitted on an H100. For 32 columns of 64 rows: one for each token, those that decode them, and what is not
# hidden behind other warps. Then for a block's start and end, and for each result that it writes.
LEAST_TOKENS_PAID, DECODE_CYCLES, LOOKUP_CYCLES, GROUP_CYCLES = 32, 10, 75, 120
BLOCK_CYCLES, RESULT_CYCLES = 6000, 0.1


class Block(NamedTuple):
    """The constants of mat_mat.cu."""

    tokens: int
    warps: int
    slices: int
    width: int
    ahead: int
    resident: int
    groups: int = 0

    @property
    def rows(self) -> int:
        return 16 * self.warps * self.slices

    def shared_bytes(self, weight: Operand) -> int:
        """Without the codebook."""
        step = _step_bytes(weight)
        if is_quantized(weight):
            ring = ceil_div(self.ahead * self.width, tiles.TILE_WIDTH) * step
        else:
            ring = (self.ahead + 1) * (step * self.width // tiles.TILE_WIDTH + 32)
        return round_up(
            self.tokens * (2 * (self.ahead + 2) * self.width + 8) + self.rows * ring + BARRIER_BYTES, SHARED_ALIGNMENT
        )

    def room(self, device: Gpu) -> int:
        return (device.target.shared_per_block + KIB) // self.resident - KIB

    def fits(self, weight: Operand, device: Gpu) -> bool:
        return self.shared_bytes(weight) + LEAST_CODEBOOK_ROOM * is_quantized(weight) <= self.room(device)


SMALLEST = Block(16, 4, 1, 64, 1, 1)  # it fits any GPU and type
# For GPUs with warpgroups.
PACKED_BLOCKS = (
    Block(16, 4, 1, 256, 2, 3),
    Block(32, 4, 1, 128, 4, 2),
    Block(64, 4, 1, 128, 3, 2),
    Block(128, 4, 1, 64, 4, 2),
    Block(128, 8, 1, 64, 3, 2),
    Block(128, 12, 1, 128, 2, 1),
    Block(160, 8, 1, 64, 4, 1),
    Block(256, 8, 1, 64, 3, 1),
)
EXPERT_BLOCKS = (Block(16, 8, 1, 256, 1, 3), Block(32, 8, 1, 128, 2, 2), Block(96, 16, 1, 64, 4, 1))
FLOAT_BLOCKS = (
    Block(16, 4, 1, 128, 4, 1),
    Block(64, 4, 1, 64, 6, 1),
    Block(128, 8, 1, 64, 3, 1),
    Block(256, 8, 1, 64, 2, 1),
)
# For the others.
WARP_BLOCKS = (Block(16, 4, 1, 128, 2, 2), Block(64, 4, 1, 64, 2, 2), Block(128, 8, 2, 64, 1, 1))


def _step_bytes(weight: Operand) -> int:
    """Of a row."""
    return (
        weight.itemsize * tiles.TILE_WIDTH if isinstance(weight, Tensor) else weight.format.row_bytes(tiles.TILE_WIDTH)
    )


def _cycles(node: Projection, block: Block, device: Gpu) -> float:
    """That the busiest multiprocessor takes."""
    pairs, bins = operands.pairs_of(node), sorting.bins_of(node)
    batches = min(pairs, bins) * ceil_div(ceil_div(pairs, bins), block.tokens)
    blocks = batches * sum(ceil_div(weight.shape[-2], block.rows) for weight in node.weights)
    looks_up = any(isinstance(weight, Packed) and weight.format.codebook is not None for weight in node.weights)
    decoding = LOOKUP_CYCLES if looks_up else DECODE_CYCLES

    def side_by_side(count: int) -> float:
        group = GROUP_CYCLES + count * block.rows / 64 * (max(block.tokens, LEAST_TOKENS_PAID) + decoding)
        return node.x.shape[-1] / 32 * group + BLOCK_CYCLES + count * block.rows * block.tokens * RESULT_CYCLES

    rounds, rest = divmod(ceil_div(blocks, device.target.multiprocessors), block.resident)
    return rounds * side_by_side(block.resident) + bool(rest) * side_by_side(rest)


def _block(node: Projection, device: Gpu) -> Block:
    def fitting(blocks: Sequence[Block]) -> list[Block]:
        return [block for block in blocks if all(block.fits(weight, device) for weight in node.weights)]

    if not device.target.has_warpgroups:
        blocks = fitting(WARP_BLOCKS if device.target.has_mma else ())
    elif not operands.is_tiled(node):
        blocks = fitting(FLOAT_BLOCKS)
    else:
        average = operands.pairs_of(node) / sorting.bins_of(node)
        for_experts = fitting(EXPERT_BLOCKS if isinstance(node, MulMatIndexed) else ())
        blocks = [block for block in for_experts if block.tokens >= average][:1] or fitting(PACKED_BLOCKS)
    block = min(blocks, key=lambda block: _cycles(node, block, device), default=SMALLEST)
    return block._replace(groups=int(device.target.has_warpgroups))


def _has_whole_pieces(weight: Operand) -> bool:
    """Floats are copied 16 aligned bytes at a time."""
    if isinstance(weight, Tensor):
        return weight.has_dense_rows and weight.row_alignment >= 16 and weight.shape[-1] % 8 == 0
    return weight.shape[-1] % 16 == 0


def gate(node: Projection, device: Gpu) -> Refusal | None:
    routed, is_prompt, k = isinstance(node, MulMatIndexed), node.family is Family.PREFILL, node.x.shape[-1]
    any_count = routed or is_prompt or device.target.has_warpgroups
    return (
        unless(is_prompt or operands.is_tiled(node), "it takes floats only for prompts")
        or unless(routed or device.target.has_mma, "on this GPU, only BLAS uses the tensor cores")
        or unless(any_count or operands.pairs_of(node) <= MOST_TOKENS, f"it takes at most {MOST_TOKENS} tokens")
        or unless(all(map(_has_whole_pieces, node.weights)), "it takes rows of whole and aligned runs of 16 bytes")
        or unless(0 < k <= MOST_K, f"it takes k from 1 to {MOST_K}")
        or unless(
            sum(ceil_div(weight.shape[-2], SMALLEST.rows) for weight in node.weights) <= operands.GRID_Y_LIMIT,
            "the weights have too many rows for its grid",
        )
        or operands.need_aligned_operands(node)
        or need_rows(*node.outs, operands.residual_of(node), dtypes=(node.outs[0].dtype,))
    )


def _narrow(node: Projection, batches: Argument) -> Launch:
    """k alone decides the order of its sums."""
    k = node.x.shape[-1]
    steps = tiles.steps_of(k)
    each = next(each for most, each in NARROW_SHARES if steps <= most)
    kernel = instance("mul_mat/narrow.cu", "narrow_rows", node.x.dtype, each)
    arguments = batches, operands.activation(node), operands.routing(node)
    return launch(kernel, node.x.size // k, ceil_div(steps, each) * WARP, *arguments)


def _is_whole(node: Projection, alike: Sequence[Product]) -> bool:
    written = filter(None, (operands.residual_of(node), *(product.out for product in alike)))
    return all(out.shape[-1] % 2 == 0 and out.row_alignment >= 2 * out.itemsize for out in written)


def plan(node: Projection, device: Gpu) -> list[Launch]:
    block, pairs, k = _block(node, device), operands.pairs_of(node), node.x.shape[-1]
    launches, slots = sorting.sort_pairs(node, block.tokens)
    count = sorting.most_batches(node, block.tokens)
    x = Tensor.empty((count * block.tokens, round_up(k, tiles.TILE_WIDTH)), F16)
    batches = x, Tensor.empty((node.x.size // k,)), *slots, pairs, block.tokens
    launches.append(_narrow(node, batches))
    for index, alike in enumerate(operands.largest_first(node)):
        weight, panels = alike[0].weight, [ceil_div(product.rows, block.rows) for product in alike]
        own, codebook, copies, codebook_bytes = block.shared_bytes(weight), None, 1, 0
        if is_quantized(weight):
            codebook, room = tiles.codebook(device, alike[0].format), block.room(device) - own
            copies, codebook_bytes = tiles.shared_codebook(alike[0].format, min(MOST_CODEBOOK_ROOM, room))
        constants = operands.kind_of(weight), node.outs[0].dtype, _is_whole(node, alike), copies, *block
        # No more blocks than are needed must fit, or those that start early would crowd some multiprocessors.
        resident = min(block.resident, ceil_div(count * sum(panels), device.target.multiprocessors))
        launches.append(
            launch(
                instance("mul_mat/mat_mat.cu", "mat_mat", *constants),
                (count, sum(panels)),
                block.warps * WARP,
                *(index > 0, operands.products(node, alike, panels), batches, operands.routing(node), codebook, k),
                shared=max(codebook_bytes + own, device.target.shared_per_block // (resident + 1) + KIB),
            )
        )
    return launches


KERNELS = (Kernel("mat_mat", MulMat, gate, plan), Kernel("mat_mat", MulMatIndexed, gate, plan))
