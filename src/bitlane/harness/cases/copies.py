"""Cases for copy and concat."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import permutations, product

import numpy as np

from bitlane import ops
from bitlane.harness.case import Case, Inputs
from bitlane.ops.concat import joined_shape
from bitlane.ops.copy import CONVERTIBLE
from bitlane.tensor import F16, F32, I32, U8, Array, DType, Shape, Tensor

# Makes a tensor of a shape and type, in some layout, out of a dense one that the first argument supplies.
Layout = Callable[[Callable[[Shape, DType], Tensor], Shape, DType], Tensor]
Dense = Callable[[Shape, DType], Tensor]

SIZES = [np.dtype(name) for name in ("u1", "f2", "V3", "f4", "V5", "V6", "V7", "f8", "c16")]


def dense(make: Dense, shape: Shape, dtype: DType) -> Tensor:
    return make(shape, dtype)


def gapped(make: Dense, shape: Shape, dtype: DType) -> Tensor:
    return make((*shape[:-1], shape[-1] + 1), dtype)[..., 1:]


def padded(make: Dense, shape: Shape, dtype: DType) -> Tensor:
    """With a gap on every axis."""
    return make(tuple(size + 2 for size in shape), dtype)[(slice(1, -1),) * len(shape)]


def stepped(make: Dense, shape: Shape, dtype: DType) -> Tensor:
    return make((*shape[:-1], 2 * shape[-1]), dtype)[..., ::2]


def transposed(make: Dense, shape: Shape, dtype: DType) -> Tensor:
    order = (*range(len(shape) - 2), -1, -2)
    return make(tuple(shape[axis] for axis in order), dtype).transpose(*order)


def fortran(make: Dense, shape: Shape, dtype: DType) -> Tensor:
    return make(shape[::-1], dtype).T


def backward(make: Dense, shape: Shape, dtype: DType) -> Tensor:
    return make(shape, dtype)[(slice(None, None, -1),) * len(shape)]


def broadcast(make: Dense, shape: Shape, dtype: DType) -> Tensor:
    return make(shape[1:], dtype).broadcast_to(shape)


def unaligned(make: Dense, shape: Shape, dtype: DType) -> Tensor:
    raw = make((math.prod(shape) * dtype.itemsize + 1,), U8)
    return replace(Tensor.dense(raw.buffer, shape, dtype), offset=1)


def _label(shape: Shape, layout: Layout) -> str:
    return "x".join(map(str, shape)) + ("" if layout is dense else f" {layout.__name__}")


def _bits(on: Inputs) -> Dense:
    return lambda shape, dtype: on.bits(*shape, dtype=dtype)


def concat(axis: int, *parts: tuple[Shape, Layout], into: Layout = dense, dtype: DType = F32) -> Case:
    def build(on: Inputs) -> None:
        out = into(Tensor.empty, joined_shape([shape for shape, _ in parts], axis), dtype)
        ops.concat([layout(_bits(on), shape, dtype) for shape, layout in parts], axis, out)

    labels = " + ".join(_label(*part) for part in parts[:3]) + f" + {len(parts) - 3} more" * (len(parts) > 3)
    return Case("concat", f"{dtype} {labels} axis={axis}" + f" into {into.__name__}" * (into is not dense), build)


def copy(shape: Shape, layout: Layout, into: Layout = dense, new_shape: Shape = (), dtype: DType = F32) -> Case:
    def build(on: Inputs) -> None:
        ops.copy(layout(_bits(on), shape, dtype), into(Tensor.empty, new_shape or shape, dtype))

    return Case("copy", f"{dtype} {_label(shape, layout)} to {_label(new_shape or shape, into)}", build)


def conversion(source: DType, to: DType, shape: Shape, layout: Layout = dense, into: Layout = dense) -> Case:
    """Of numbers of every magnitude. NumPy defines neither a NaN's payload nor an integer out of range."""

    def draw(rng: np.random.Generator, nbytes: int) -> Array:
        count = nbytes // source.itemsize
        exponents = (0, 30) if source == I32 else (-4, 15) if to == I32 else (-30, 18)
        with np.errstate(over="ignore"):
            values = (rng.uniform(-1, 1, count) * 2.0 ** rng.integers(*exponents, count)).astype(source)
        return np.concatenate([np.zeros(nbytes - values.nbytes, np.uint8), values.view(np.uint8)])

    def build(on: Inputs) -> None:
        def make(shape: Shape, dtype: DType) -> Tensor:
            raw = on.random(lambda rng: draw(rng, math.prod(shape) * dtype.itemsize))
            return Tensor.dense(raw.buffer, shape, dtype)

        ops.copy(layout(make, shape, source), into(Tensor.empty, shape, to))

    return Case("copy", f"{source} {_label(shape, layout)} to {to} {_label(shape, into)}", build)


def conv_input(channels: int, tokens: int, *batch: int, dtype: DType = F32) -> Case:
    """A convolution's state, joined with tokens that lie one a row."""
    return concat(-1, ((*batch, channels, 3), dense), ((*batch, channels, tokens), transposed), dtype=dtype)


def _tests() -> Iterator[Case]:
    widths = (1, 31, 32, 511, 512, 513, 1024, 1537, 2048)
    yield from (conv_input(channels, tokens) for tokens, channels in product(widths, (31, 32, 33, 64)))
    four = (14, 13, 12, 11)
    for axis, (first, second) in product(range(4), product((dense, padded), repeat=2)):
        yield concat(axis, (four, first), ((*four[:axis], 7, *four[axis + 1 :]), second))
    yield from (copy((33, 20), layout, into) for layout in (broadcast, backward) for into in (stepped, unaligned))
    yield from (copy((9, 70), transposed, dtype=dtype) for dtype in SIZES)
    yield from (conversion(source, to, (5, 204)) for source, to in permutations(CONVERTIBLE, 2))
    yield conversion(F32, F16, (7, 33), unaligned, unaligned)
    yield copy((6, 35), gapped, gapped, (10, 21))
    yield copy((2, 3, 2, 2, 3, 2, 2, 2, 3, 2), fortran)
    yield concat(1, *(((5, width), dense) for width in range(40)))
    yield concat(0, ((0, 3), dense), ((0, 3), dense))


def _benchmarks() -> Iterator[Case]:
    yield from (conv_input(8192, tokens) for tokens in (1, 4, 512, 1024, 2048))
    yield copy((8192, 3), gapped, new_shape=(3 * 8192,))
    yield concat(0, ((4096, 2048), dense), ((11, 2048), dense))
    yield conv_input(8192, 2048, dtype=F16)
    yield concat(1, ((8192, 512), dense), ((8192, 128), dense))
    yield copy((8192, 512), gapped)
    yield conversion(F32, F16, (4096, 2048))


TESTS, BENCHMARKS = list(_tests()), list(_benchmarks())
