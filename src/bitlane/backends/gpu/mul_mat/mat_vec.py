"""A few tokens, or the first pairs of a mixture of experts, times packed weights."""

from typing import NamedTuple

from bitlane.backends.gpu import lookahead
from bitlane.backends.gpu.device import WARP, Gpu, Launch, instance, launch, spelled
from bitlane.backends.gpu.layers.conv import chain_kernel, chained
from bitlane.backends.gpu.mul_mat import int8, known, operands, tiles
from bitlane.backends.gpu.mul_mat.mat_vec_blocks import (
    WARPS,
    Part,
    ahead,
    blocks_a_pair,
    divide,
    quantizes_apart,
    token_bytes,
)
from bitlane.backends.kernel import Kernel, Refusal, unless
from bitlane.backends.steps import Argument
from bitlane.ops import ConvUpdate, MulMat, MulMatIndexed, Projection, RoutedAndShared
from bitlane.ops.family import Family
from bitlane.tensor import U8, Tensor, round_up

MOST_TOKENS, MOST_Q8_TOKENS, MOST_PAIRS = 8, 16, 128
MOST_ROWS = 1 << 23  # for stream.h's quotient
TOO_LONG = "x does not fit in shared memory"


class Job(NamedTuple):
    """A MatVec of mat_vec.cu."""

    node: Projection
    part: Part
    tokens: int  # of a batch
    most_rows: int
    quantized: Tensor | None
    leads: bool  # no launch of its node comes before

    @property
    def steps(self) -> int:
        return tiles.steps_of(self.node.x.shape[-1])

    @property
    def streams(self) -> bool:
        return self.leads and self.tokens == 1

    @property
    def may_look_ahead(self) -> bool:
        """Some blocks of its first product have asked for all their tiles when they start to multiply."""
        bands = tiles.bands_of(self.part.alike[0].rows) // self.part.blocks[0]
        return self.streams and bands * self.steps <= sum(self.part.ring) * WARPS

    @property
    def type(self) -> str:
        node, part, format = self.node, self.part, self.part.alike[0].format
        has = known.has(
            **known.of_activation(node, gated=not self.quantized),
            **known.of_results(node, part.alike),
            quantized_x=self.quantized,
            lookahead=self.may_look_ahead,
        )
        cut, capacity = tiles.cut_bytes(format, node.x.shape[-1]), round_up(self.tokens, min(2, self.tokens))
        constants = format, cut, node.x.dtype, capacity, part.copies, WARPS, *part.ring, ahead(node, self.tokens), has
        return spelled("MatVec", *constants)

    def argument(self, device: Gpu) -> Argument:
        node, alike = self.node, self.part.alike
        return (
            *(self.steps, self.tokens, token_bytes(node), self.most_rows),
            *(tiles.codebook(device, alike[0].format), self.quantized, operands.routing(node)),
            *(operands.activation(node), operands.products(node, alike, self.part.blocks)),
        )


def _most_tokens(node: Projection, device: Gpu) -> int:
    """Q8_0 has bytes enough to hide the arithmetic of twice as many."""
    is_q8 = all(alike[0].format.name == "Q8_0" for alike in operands.by_kind(node))
    return MOST_Q8_TOKENS if is_q8 and device.target.has_warpgroups else MOST_TOKENS


def _batch(node: Projection, device: Gpu) -> int:
    """The most tokens that a block can take, of the counts that make whole batches; 0 if not even one fits."""
    pairs = 1 if isinstance(node, MulMatIndexed) else operands.pairs_of(node)
    for tokens in range(min(pairs, _most_tokens(node, device)), 0, -1):
        parts = divide(node, tokens, device).parts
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
        or unless(all(w.shape[-2] < MOST_ROWS for w in node.weights), f"it takes fewer than {MOST_ROWS} weight rows")
        or unless(_batch(node, device) >= (1 if alone or routed else pairs), TOO_LONG)
        or operands.need_aligned_operands(node)
    )


def _jobs(node: Projection, device: Gpu, wave: int = 0) -> tuple[list[Launch], list[Job], Job | None]:
    """The launch that quantizes x if there is one, a job for each launch after it, and the rider of the first."""
    k, tokens, launches, quantized = node.x.shape[-1], _batch(node, device), [], None
    if quantizes_apart(node, tokens):
        quantized = Tensor.empty((node.x.size // k, token_bytes(node)), U8)
        arguments = quantized, token_bytes(node), operands.activation(node), tiles.steps_of(k)
        launches.append(int8.quantize("quantize_steps", node, node.x.size // k, *arguments))
    parts, has_rider, most_rows = divide(node, tokens, device, wave)
    jobs = [Job(node, part, tokens, most_rows, quantized, leads=part is parts[0]) for part in parts]
    return (launches, jobs[:-1], jobs[-1]) if has_rider else (launches, jobs, None)


def _launch(main: Job, rider: Job | None, device: Gpu, conv: ConvUpdate | None = None) -> Launch:
    node, weight, chain = main.node, main.part.alike[0].weight, chained(conv)
    blocks, batches = sum(main.part.blocks), operands.pairs_of(node) // main.tokens
    step = launch(
        instance("mul_mat/mat_vec.cu", "mat_vec", main.type, rider.type if rider else "NoRider", chain.type),
        blocks * batches + sum(rider.part.blocks) if rider else (blocks, batches),
        WARPS * WARP,
        *(not main.leads, True, main.argument(device), rider.argument(device) if rider else (0,)),
        *(chain.argument, lookahead.NOTHING),
        shared=max(main.part.shared, rider.part.shared if rider else 0),
    )
    if not main.streams:
        return step
    return lookahead.Streaming(
        **vars(step),
        weight=weight,
        matrix_bytes=operands.strides_of(weight)[1],
        ids=node.ids if isinstance(node, MulMatIndexed) else None,
        routing=operands.routing(node),
        may_look_ahead=main.may_look_ahead,
    )


def plan(node: Projection, device: Gpu, conv: ConvUpdate | None = None) -> list[Launch]:
    launches, (first, *others), rider = _jobs(node, device)
    return [*launches, _launch(first, rider, device, conv), *(_launch(job, None, device, conv) for job in others)]


def _gate_with_shared(node: RoutedAndShared, device: Gpu) -> Refusal | None:
    return (
        gate(node.routed, device)
        or gate(node.shared, device)
        or unless(operands.pairs_of(node.shared) <= MOST_TOKENS, f"it takes at most {MOST_TOKENS} tokens")
        or unless(all(len([*operands.by_kind(part)]) == 1 for part in node.parts), "gate and up differ in type")
        or unless(blocks_a_pair(node, device) > 0, "the chosen experts cannot spare the multiprocessors")
        or unless(_plan_with_shared(node, device)[-1].shared <= device.target.shared_per_block, TOO_LONG)
    )


def _plan_with_shared(node: RoutedAndShared, device: Gpu) -> list[Launch]:
    """The shared expert's blocks are few, so they quantize x for themselves."""
    each, tokens = blocks_a_pair(node, device), operands.pairs_of(node.shared)
    launches, (main,), _ = _jobs(node.routed, device, each)
    spare = device.target.multiprocessors - each * operands.pairs_of(node.routed)
    (part,), _, most_rows = divide(node.shared, tokens, device, spare)
    return [*launches, _launch(main, Job(node.shared, part, tokens, most_rows, quantized=None, leads=True), device)]


KERNELS = (
    Kernel("mat_vec", MulMat, gate, plan),
    Kernel("mat_vec", MulMatIndexed, gate, plan),
    Kernel("mat_vec", RoutedAndShared, _gate_with_shared, _plan_with_shared),
    chain_kernel("mat_vec", MulMat, gate, plan),
)
