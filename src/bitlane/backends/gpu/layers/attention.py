"""Flash attention: how a block's warps are laid out, and how far the keys are split."""

from typing import NamedTuple

from bitlane import ops
from bitlane.backends.gpu.device import KIB, WARP, Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.operands import TILE, VECTOR_BYTES, arrival_counters, heads, padded_row_bytes, rows
from bitlane.backends.kernel import Kernel, Refusal, need_dense, need_rows, unless
from bitlane.tensor import F16, U8, Tensor, ceil_div

LARGEST_HEAD = 256  # a warp keeps 16 rows of results in registers
STATIC_SHARED = 16
# A split must be worth the trip through memory that merging it takes.
LEAST_SPLIT_BYTES = 128 * KIB


class Block(NamedTuple):
    """The kernel's constants."""

    row_warps: int
    key_warps: int
    warp_keys: int
    slots: int

    @property
    def rows(self) -> int:
        return self.row_warps * TILE

    @property
    def batch(self) -> int:
        return self.key_warps * self.warp_keys

    def shared_bytes(self, size: int) -> int:
        return (self.rows + self.slots * self.batch) * padded_row_bytes(size)


# The first that fits in shared memory is used.
FOR_FEW_ROWS = (Block(1, 8, 16, 4), Block(1, 8, 16, 2), Block(1, 4, 16, 2), Block(1, 2, 16, 2))
FOR_MANY_ROWS = (Block(8, 1, 64, 2), Block(4, 1, 32, 2), Block(4, 1, 16, 2))


def _gate(node: ops.Attention, device: Gpu) -> Refusal | None:
    size = node.q.shape[2]
    return (
        unless(size % TILE == 0 and size <= LARGEST_HEAD, f"heads must be a multiple of {TILE} up to {LARGEST_HEAD}")
        or need_rows(node.out, node.q, node.gate, alignment=VECTOR_BYTES)
        or need_dense(node.keys, node.values, dtypes=[F16], alignment=VECTOR_BYTES)
    )


def _plan(node: ops.Attention, device: Gpu) -> list[Launch]:
    (tokens, query_heads, size), (key_heads, capacity, _) = node.q.shape, node.keys.shape
    group, room = query_heads // key_heads, device.target.shared_per_block - STATIC_SHARED
    choices = FOR_FEW_ROWS if tokens * group <= TILE else FOR_MANY_ROWS
    block = next(block for block in choices if block.shared_bytes(size) <= room)

    row_blocks = ceil_div(tokens * group, block.rows)
    teams = key_heads * row_blocks
    least_batches = ceil_div(LEAST_SPLIT_BYTES, 2 * block.batch * size * F16.itemsize)
    splits = max(1, min(device.target.multiprocessors // teams, ceil_div(capacity, least_batches * block.batch)))
    parts = Tensor.empty((teams, splits, block.rows, padded_row_bytes(size)), U8) if splits > 1 else None

    operands = (heads(node.out), heads(node.q), (rows(node.keys), rows(node.values)), node.position, heads(node.gate))
    return [
        launch(
            instance("layers/attention.cu", "attention", size, group, *block, least_batches),
            (key_heads, row_blocks, splits),
            block.row_warps * block.key_warps * WARP,
            *(*operands, parts, arrival_counters(device), tokens),
            shared=block.shared_bytes(size),
        )
    ]


KERNELS = (Kernel("attention_flash", ops.Attention, _gate, _plan),)
