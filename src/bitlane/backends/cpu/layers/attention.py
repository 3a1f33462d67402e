"""Attention: tiled for many queries, and split over the cache for a few."""

import math

from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.cpu.layers.views import MAX_HEAD_SIZE, heads, tasks_for
from bitlane.backends.kernel import Kernel, Refusal, need_rows, unless
from bitlane.backends.steps import Argument
from bitlane.ops import Attention
from bitlane.ops.attention import CACHE_TILE
from bitlane.tensor import F16, I32, Tensor, ceil_div

# Queries of one key head that a task takes. Tiled blocks are whole panels of every instruction set.
SMALL_TILED_BLOCK, TILED_BLOCK, SPLIT_BLOCK = 48, 96, 32


def _queries(node: Attention) -> int:
    """Of one key head."""
    return node.q.shape[0] * node.q.shape[1] // node.keys.shape[0]


def _blocks(node: Attention, block: int) -> int:
    return node.keys.shape[0] * ceil_div(_queries(node), block)


def _arguments(node: Attention) -> Argument:
    key_heads, _, size = node.keys.shape
    operands = map(heads, (node.out, node.q, node.gate, node.keys, node.values))
    return *operands, node.position, key_heads, node.q.shape[1] // key_heads, _queries(node), size, node.scale


def _gate(node: Attention, cpu: Cpu) -> Refusal | None:
    _, capacity, size = node.keys.shape
    return (
        unless(size <= MAX_HEAD_SIZE, f"heads are wider than {MAX_HEAD_SIZE}")
        or unless(capacity % CACHE_TILE == 0, f"the cache is not whole tiles of {CACHE_TILE}")
        or unless(node.keys[0].is_dense and node.values[0].is_dense, "a head's cache is not packed")
        or need_rows(node.out, node.q, node.gate)
        or need_rows(node.keys, node.values, dtypes=(F16,))
        or need_rows(node.position, dtypes=(I32,))
    )


def _tiled_gate(node: Attention, cpu: Cpu) -> Refusal | None:
    return (
        unless(_queries(node) > SPLIT_BLOCK, "too few queries to fill the lanes")
        or unless(2 * _blocks(node, SMALL_TILED_BLOCK) >= cpu.threads, "too few queries for the threads")
        or _gate(node, cpu)
    )


def _tiled_plan(node: Attention, cpu: Cpu) -> list[Call]:
    # A larger block converts the cache less often, but causal blocks differ in cost, so each thread needs several.
    block = TILED_BLOCK if _blocks(node, TILED_BLOCK) >= 4 * cpu.threads else SMALL_TILED_BLOCK
    return [call("attention_tiled", _blocks(node, block), _arguments(node), block)]


def _split_plan(node: Attention, cpu: Cpu) -> list[Call]:
    tokens, head_count, size = node.q.shape
    blocks = _blocks(node, SPLIT_BLOCK)
    # The fewest splits that give each thread the same number of tasks, or else about four.
    splits = min(cpu.threads // math.gcd(blocks, cpu.threads), ceil_div(4 * cpu.threads, blocks))
    partials = Tensor.empty((tokens * head_count, splits, size + 2))
    arguments = _arguments(node), heads(partials), splits
    return [
        call("attention_split", blocks * splits, *arguments, SPLIT_BLOCK),
        call("attention_merge", tasks_for(cpu, partials.shape[0], partials.size), *arguments),
    ]


KERNELS = (
    Kernel("attention_tiled", Attention, _tiled_gate, _tiled_plan),
    Kernel("attention_split", Attention, _gate, _split_plan),
)
