"""What all matrix products ask of a node, and the structs of kernels/gpu/mul_mat/operands.h."""

import math
from collections.abc import Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from bitlane.backends.gpu.mul_mat.tiles import band_bytes, bands_of
from bitlane.backends.kernel import Refusal, need_dense, need_rows, unless
from bitlane.backends.steps import Argument
from bitlane.ops import MulMat, MulMatIndexed, Operand
from bitlane.ops.mul_mat import Projection
from bitlane.quants import BlockFormat, Packed, is_quantized
from bitlane.tensor import FLOATS, I32, DType, Role, Tensor

MOST_PRODUCTS = 4  # in one launch
HEADS = (8, 16, 32, 64, 128, 256)  # the runs that the lanes of one warp can normalize
GRID_Y_LIMIT = 65535


class Product(NamedTuple):
    weight: Operand
    out: Tensor

    @property
    def rows(self) -> int:
        return self.weight.shape[-2]

    @property
    def format(self) -> BlockFormat:
        assert isinstance(self.weight, Packed)
        return self.weight.format


def is_tiled(node: Projection) -> bool:
    return all(map(is_quantized, node.weights))


def pairs_of(node: Projection) -> int:
    """Tokens, or for a mixture of experts tokens times the experts that each uses."""
    return math.prod(node.outs[0].shape[:-1])


def residual_of(node: Projection) -> Tensor | None:
    return node.residual if isinstance(node, MulMat) else None


def need_operands(node: Projection) -> Refusal | None:
    activations = [*filter(None, (node.x, node.gate, residual_of(node), *node.outs))]
    dense_weights = [weight for weight in node.weights if isinstance(weight, Tensor)]
    for operand in activations:
        if operand.ndim > 2 and operand.size and not operand.try_reshape(-1, operand.shape[-1]):
            return Refusal(f"the rows of {operand} are not evenly spaced", operand)
    run = node.norm.size if node.norm else node.x.shape[-1]
    return (
        unless(run in (node.x.shape[-1], *HEADS), f"it normalizes whole rows, or runs of 8, 16, ... {HEADS[-1]}")
        or need_rows(*activations, *dense_weights, dtypes=FLOATS)
        or need_rows(node.norm)
        or need_dense(node.ids if isinstance(node, MulMatIndexed) else None, dtypes=(I32,))
        # Or the layout of a model's x would choose among kernels that round differently.
        or (_need_alignment(node) if node.family and node.x.shape[-1] % 8 == 0 else None)
    )


def _need_alignment(node: Projection) -> Refusal | None:
    return need_rows(node.x, node.gate, dtypes=(node.x.dtype,), alignment=16) or need_rows(node.norm, alignment=16)


def need_aligned_operands(node: Projection) -> Refusal | None:
    return need_operands(node) or _need_alignment(node)


def rows(matrix: Tensor | None) -> tuple[Argument, ...]:
    if matrix is None or not matrix.size:
        return None, 0, 0
    return matrix, matrix.reshape(-1, matrix.shape[-1]).strides[0], FLOATS.index(matrix.dtype)


def head_of(node: Projection) -> int:
    """The run of values that is normalized by itself, unless that is the whole row."""
    return node.norm.size if node.norm and node.norm.size != node.x.shape[-1] else 0


def norm(node: Projection) -> tuple[Argument, ...]:
    return node.norm, node.x.shape[-1], head_of(node), float(node.eps)


def activation(node: Projection) -> tuple[Argument, ...]:
    return norm(node), rows(node.x), rows(node.gate), node.curve


def routing(node: Projection) -> tuple[Argument, ...]:
    if not isinstance(node, MulMatIndexed):
        return None, 1, 1
    return node.ids, node.weights[0].shape[0], node.ids.shape[1] // node.x.shape[1]


def kind_of(weight: Operand) -> BlockFormat | DType:
    return weight.format if isinstance(weight, Packed) else weight.dtype


def strides_of(weight: Operand) -> tuple[int, int]:
    """In bytes: of a row, or of a band of tiles, and of a matrix."""
    if isinstance(weight, Tensor):
        return weight.strides[-2], weight.strides[0]
    rows, k = weight.shape[-2:]
    if not is_quantized(weight):
        return weight.format.row_bytes(k), rows * weight.format.row_bytes(k)
    band = band_bytes(weight.format, k)
    return band, band * bands_of(rows)


def by_kind(node: Projection) -> Iterator[list[Product]]:
    """The products that can share a launch."""
    kinds: dict[BlockFormat | DType, list[Product]] = {}
    for weight, out in zip(node.weights, node.outs, strict=True):
        kinds.setdefault(kind_of(weight), []).append(Product(weight, out))
    for alike in kinds.values():
        yield from (alike[first : first + MOST_PRODUCTS] for first in range(0, len(alike), MOST_PRODUCTS))


def largest_first(node: Projection) -> list[list[Product]]:
    """The launches of a node that run side by side start in this order."""
    return sorted(by_kind(node), key=lambda alike: -sum(product.weight.nbytes for product in alike))


def products(node: Projection, alike: Sequence[Product], blocks: Sequence[int]) -> tuple[Argument, ...]:
    """`blocks` says how many each product gets."""
    present = [(product.weight, product.rows, *strides_of(product.weight), rows(product.out)) for product in alike]
    absent = MOST_PRODUCTS - len(alike)
    constant = all(product.weight.buffer.role is Role.WEIGHT for product in alike)
    first_blocks = accumulate([*blocks, *[0] * absent], initial=0)
    return constant, *first_blocks, *present, *[(None, 0, 0, 0, rows(None))] * absent, rows(residual_of(node))
