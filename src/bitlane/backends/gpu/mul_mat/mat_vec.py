"""One token, or a few pairs of a mixture of experts, times packed weights."""

from collections.abc import Sequence
from itertools import count

from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.mul_mat import operands, tiles
from bitlane.backends.gpu.mul_mat.operands import Product
from bitlane.backends.kernel import Kernel, Refusal, unless
from bitlane.ops import MulMat, MulMatIndexed
from bitlane.ops.mul_mat import Projection
from bitlane.quants import Packed
from bitlane.tensor import ceil_div

WARPS = 16
MOST_BANDS = WARPS * WARP // tiles.TILE_ROWS  # of a block: a thread writes one row
TOKEN_STEP_BYTES = tiles.TILE_WIDTH + 32
SUMS_BYTES = 4 * (WARPS + (MOST_BANDS + WARPS) * tiles.TILE_ROWS)
PREFETCHED_BYTES = 2200  # by each warp
MOST_PAIRS = 64


def _shared_bytes(weight: Packed, device: Gpu) -> int:
    _, codebook = tiles.shared_codebook(device, weight.format)
    return codebook + tiles.steps_of(weight.shape[-1]) * TOKEN_STEP_BYTES + SUMS_BYTES


def gate(node: Projection, device: Gpu) -> Refusal | None:
    most = MOST_PAIRS if isinstance(node, MulMatIndexed) else 1
    shared = [_shared_bytes(weight, device) for weight in node.weights if isinstance(weight, Packed)]
    return (
        unless(operands.is_packed(node), "the weights are dense")
        or unless(operands.pairs_of(node) <= most, f"it takes at most {most} rows of x")
        or unless(max(shared) <= device.target.shared_per_block, "a row of x does not fit in shared memory")
        or operands.need_aligned_operands(node)
    )


def _blocks(alike: Sequence[Product], wave: int) -> list[int]:
    """Each product's share of the fewest whole waves of blocks."""
    bands = [tiles.bands_of(product.rows) for product in alike]
    for waves in count(ceil_div(sum(bands), wave * MOST_BANDS)):
        for each in range(ceil_div(sum(bands), wave * waves), MOST_BANDS + 1):
            blocks = [ceil_div(its, each) for its in bands]
            if (spare := wave * waves - sum(blocks)) >= 0:
                largest = bands.index(max(bands))
                blocks[largest] = min(blocks[largest] + spare, bands[largest])
                return blocks
    raise AssertionError


def plan(node: Projection, device: Gpu) -> list[Launch]:
    pairs, steps = operands.pairs_of(node), tiles.steps_of(node.x.shape[-1])
    launches = []
    for alike in operands.by_kind(node):
        weight = alike[0].weight
        assert isinstance(weight, Packed)
        copies, _ = tiles.shared_codebook(device, weight.format)
        blocks = _blocks(alike, max(1, device.target.multiprocessors // pairs))
        launches.append(
            launch(
                instance(
                    "mul_mat/mat_vec.cu",
                    "mat_vec",
                    weight.format,
                    node.x.dtype,
                    copies,
                    WARPS,
                    2 if tiles.tile_bytes(weight.format) < 1500 else 1,
                ),
                (sum(blocks), pairs),
                WARPS * WARP,
                *(operands.products(node, alike, blocks), operands.activation(node), operands.routing(node)),
                *(tiles.codebook(device, weight.format), steps, PREFETCHED_BYTES // tiles.tile_bytes(weight.format)),
                shared=_shared_bytes(weight, device),
            )
        )
    return launches


KERNELS = (Kernel("mat_vec", MulMat, gate, plan), Kernel("mat_vec", MulMatIndexed, gate, plan))
