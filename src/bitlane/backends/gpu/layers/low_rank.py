"""The kernel for add_low_rank."""

from bitlane.backends.gpu.device import Gpu, Launch, instance, launch
from bitlane.backends.gpu.layers.conv import chain_kernel, chained
from bitlane.backends.gpu.layers.operands import VECTOR_BYTES, rows
from bitlane.backends.kernel import Kernel, Refusal, need_rows
from bitlane.ops import ConvUpdate
from bitlane.ops.add_low_rank import RANK_RUN, AddLowRank
from bitlane.tensor import ceil_div

THREADS, MOST_UPDATES, THREAD_TOKENS = 256, 4, 8


def gate(node: AddLowRank, device: Gpu) -> Refusal | None:
    return need_rows(*node.outs, *node.bases, *node.factors, node.residual) or need_rows(
        *node.xs, alignment=VECTOR_BYTES
    )


def plan(node: AddLowRank, device: Gpu, conv: ConvUpdate | None = None) -> list[Launch]:
    tokens, updates, launches = node.outs[0].shape[0], node.updates(), []
    each, chain = 1 if tokens == 1 else THREAD_TOKENS, chained(conv)
    kernel = instance("layers/add_low_rank.cu", "add_low_rank", MOST_UPDATES, each, RANK_RUN, THREADS, chain.type)
    for first in range(0, len(updates), MOST_UPDATES):
        some = updates[first : first + MOST_UPDATES]
        table = [(*map(rows, (out, base, x, factor)), out.shape[1], x.shape[1]) for out, base, x, factor in some]
        grid = ceil_div(max(out.shape[1] for out, *_ in some), THREADS), ceil_div(tokens, each), len(some)
        padded = *table, *table[:1] * (MOST_UPDATES - len(table))
        launches.append(launch(kernel, grid, THREADS, padded, rows(node.residual), tokens, chain.argument))
    return launches


KERNELS = (Kernel("add_low_rank", AddLowRank, gate, plan), chain_kernel("add_low_rank", AddLowRank, gate, plan))
