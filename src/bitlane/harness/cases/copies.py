"""Cases for copy and concat."""

import math
from collections.abc import Callable, Iterator
from dataclasses import replace
from itertools import chain, permutations, product

import numpy as np

from bitlane import ops
from bitlane.harness.case import Case, Inputs
from bitlane.ops.concat import joined_shape
from bitlane.ops.copy import CONVERTIBLE
from bitlane.tensor import F16, F32, I32, U8, Array, DType, Shape, Tensor
from bitlane.tensor.moves import Path

Dense = Callable[[Shape, DType], Tensor]
Layout = Callable[[Dense, Shape, DType], Tensor]  # gives a view of that shape, of a dense tensor that it asks for

SIZES = [np.dtype(name) for name in ("u1", "f2", "V3", "f4", "V5", "V6", "V7", "f8", "c16")]
WORDS = [dtype for dtype in SIZES if dtype.kind != "V"]
WIDTHS, CHANNELS = (1, 31, 32, 511, 512, 513, 1024, 1537, 2048), (31, 32, 33, 64)


def dense(make: Dense, shape: Shape, dtype: DType) -> Tensor:
    return make(shape, dtype)


def gapped(make: Dense, shape: Shape, dtype: DType) -> Tensor:
    return make((*shape[:-1], shape[-1] + 1), dtype)[..., 1:]


def spaced(make: Dense, shape: Shape, dtype: DType) -> Tensor:
    """The last columns of far wider rows."""
    return make((*shape[:-1], shape[-1] + 64), dtype)[..., 64:]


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


def _short_rows() -> Iterator[Case]:
    yield from (conv_input(8192, tokens) for tokens in (1, 2, 4))
    yield from (conv_input(2500, 1, dtype=dtype) for dtype in WORDS[:2])
    yield from (conv_input(1001, tokens, 2) for tokens in (1, 5))
    yield copy((8192, 3), gapped, new_shape=(3 * 8192,))
    yield from (copy((1537, 3), layout) for layout in (gapped, spaced))
    yield concat(1, ((1100, 2), backward), ((1100, 3), dense), ((1100, 1), dense), ((1100, 5), gapped))
    yield concat(1, ((1100, 1, 3), dense), ((1100, 2, 3), padded))


def _transposes() -> Iterator[Case]:
    yield from (conv_input(channels, tokens) for tokens, channels in product(WIDTHS[3:], CHANNELS))
    yield from (conv_input(700, tokens) for tokens in (32, 33, 300))
    yield from (copy((301, 270), transposed, gapped, dtype=dtype) for dtype in WORDS)
    yield conv_input(64, 513, 2)
    yield conv_input(200, 513, dtype=F16)
    yield copy((70, 3, 2, 90), fortran, padded)
    yield concat(1, ((130, 100), transposed), ((130, 2), dense), ((130, 257), transposed), ((130, 1), broadcast))
    yield conversion(F16, F32, (512, 520), transposed)


def _blocks() -> Iterator[Case]:
    yield from (concat(0, ((64, 512), dense), ((11, 512), dense), dtype=dtype) for dtype in SIZES)
    yield concat(1, ((2, 40, 512), dense), ((2, 11, 512), dense))
    yield concat(0, *(((rows, 64), dense) for rows in range(30)))
    yield copy((100, 64), backward, backward)


def _rows() -> Iterator[Case]:
    yield concat(1, ((300, 64), dense), ((300, 20), dense))
    yield from (copy((200, width), spaced) for width in (20, 256))
    yield copy((5, 300, 32), broadcast, spaced)


def _general() -> Iterator[Case]:
    yield concat(1, ((4, 3), dense), ((4, 1), transposed), ((4, 30), dense), into=gapped)
    yield from (copy((33, 20), layout, stepped) for layout in (dense, broadcast, backward, unaligned))
    yield from (copy((9, 70), stepped, dtype=dtype) for dtype in SIZES)
    yield from (conversion(source, to, (5, 204)) for source, to in permutations(CONVERTIBLE, 2))
    yield from (conversion(F32, F16, (7, 33), layout, layout) for layout in (gapped, stepped, unaligned))
    yield concat(0, ((0, 3), dense), ((0, 3), dense))
    yield copy((3, 0), dense)


def _others() -> Iterator[Case]:
    """Near the edges of the gates, which differ from device to device."""
    yield from (conv_input(channels, tokens) for tokens, channels in product(WIDTHS[:3], CHANNELS))
    yield from (conv_input(8192, tokens) for tokens in (13, 16))
    yield from (copy((1537, 15), layout) for layout in (gapped, spaced))
    four = (14, 13, 12, 11)
    for axis, (first, second, into) in product(range(4), product((dense, padded), repeat=3)):
        yield concat(axis, (four, first), ((*four[:axis], 7, *four[axis + 1 :]), second), into=into)
    yield from (conv_input(channels, tokens, 65537, dtype=F16) for channels, tokens in ((1, 1), (2, 2)))
    yield concat(1, ((65537, 1, 16), dense), ((65537, 1, 16), dense), dtype=F16)
    yield from (copy((40, 700), layout, unaligned) for layout in (dense, gapped, transposed))
    yield from (copy((9, 70), transposed, dtype=dtype) for dtype in SIZES)
    yield copy((6, 35), gapped, gapped, (10, 21))
    yield copy((2, 3, 2, 2, 3, 2, 2, 2, 3, 2), fortran)
    yield concat(2, ((3, 2, 4, 2, 3, 5), fortran), ((3, 2, 0, 2, 3, 5), dense), ((3, 2, 1, 2, 3, 5), backward))
    yield concat(1, *(((5, width), dense) for width in range(40)))


def _benchmarks() -> Iterator[Case]:
    yield from (conv_input(8192, tokens) for tokens in (1, 4, 512, 1024, 2048))
    yield copy((8192, 3), gapped, new_shape=(3 * 8192,))
    yield concat(0, ((4096, 2048), dense), ((11, 2048), dense))
    yield conv_input(8192, 2048, dtype=F16)
    yield concat(1, ((8192, 512), dense), ((8192, 128), dense))
    yield copy((8192, 512), gapped)
    yield conversion(F32, F16, (4096, 2048))


# The cases that the kernel of each path takes on every CPU and GPU.
BY_PATH = {
    Path.SHORT_ROWS: list(_short_rows()),
    Path.TRANSPOSE: list(_transposes()),
    Path.BLOCK: list(_blocks()),
    Path.ROWS: list(_rows()),
    Path.GENERAL: list(_general()),
}
TESTS, BENCHMARKS = [*chain(*BY_PATH.values()), *_others()], list(_benchmarks())
