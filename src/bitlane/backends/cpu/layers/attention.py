"""Attention: tiled for prompts, and split over the cache for decoding."""

from bitlane.backends.cpu.device import Call, Cpu, call
from bitlane.backends.cpu.layers.views import MAX_HEAD_SIZE, cache, heads, tasks_for
from bitlane.backends.kernel import Kernel, Refusal, need_dense, need_rows, unless
from bitlane.backends.steps import Argument
from bitlane.ops import Attention, Family
from bitlane.tensor import F16, U8, Tensor, ceil_div

# Queries of one key head that a task takes. They are whole panels of every instruction set.
SMALL_BLOCK, BLOCK = 48, 96
MOST_PARTS = 16  # of one row's keys
LARGEST_GROUP = 256  # whose queries fit in a thread's scratch memory


def _arguments(node: Attention) -> Argument:
    operands = *map(heads, (node.out, node.q, node.gate)), cache(node.keys), cache(node.values)
    return *operands, node.sinks, node.batch.argument, node.window, node.group, node.q.shape[2], node.scale


def _gate(node: Attention, cpu: Cpu) -> Refusal | None:
    return (
        unless(node.q.shape[2] <= MAX_HEAD_SIZE, f"heads are wider than {MAX_HEAD_SIZE}")
        or unless(node.group <= LARGEST_GROUP, f"more than {LARGEST_GROUP} heads share a key head")
        or need_rows(node.out, node.q, node.gate, node.sinks)
        or need_dense(node.keys, node.values, dtypes=(F16, U8))
    )


def _tiled_gate(node: Attention, cpu: Cpu) -> Refusal | None:
    return unless(node.batch.family is Family.PREFILL, "it is for prompts") or _gate(node, cpu)


def _tiled_plan(node: Attention, cpu: Cpu) -> list[Call]:
    key_heads, queries = node.keys.shape[1], node.batch.rows * node.group
    # A larger block converts the cache less often, but causal blocks differ in cost, so each thread needs several.
    block = BLOCK if key_heads * ceil_div(queries, BLOCK) >= 4 * cpu.threads else SMALL_BLOCK
    return [call("attention_tiled", key_heads * node.batch.most_pieces(block, node.group), _arguments(node), block)]


def _split_plan(node: Attention, cpu: Cpu) -> list[Call]:
    rows, head_count, size = node.q.shape
    arguments = _arguments(node), (heads(Tensor.empty((rows * head_count, MOST_PARTS, size + 2))), MOST_PARTS)
    return [
        call("attention_split", cpu.threads, *arguments),
        call("attention_merge", tasks_for(cpu, rows * head_count, node.q.size), *arguments),
    ]


KERNELS = (
    Kernel("attention_tiled", Attention, _tiled_gate, _tiled_plan),
    Kernel("attention_split", Attention, _gate, _split_plan),
)
