"""Shapes and strides. Axes are in NumPy order and strides count bytes."""

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import TypeAlias

Shape: TypeAlias = tuple[int, ...]


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def round_up(value: int, multiple: int) -> int:
    return ceil_div(value, multiple) * multiple


def dense_strides(shape: Shape, itemsize: int) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(itemsize)
        itemsize *= size
    return tuple(reversed(strides))


def byte_span(shape: Shape, strides: Shape, itemsize: int) -> tuple[int, int]:
    """The bytes that a view touches, [low, high), counted from its first element."""
    if 0 in shape:
        return 0, 0
    reaches = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(r for r in reaches if r < 0), sum(r for r in reaches if r > 0) + itemsize


def merge_axes(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """Drop axes of one, and join neighbours that are contiguous under every one of `strides`."""
    sizes: list[int] = []
    steps: list[Shape] = []
    for size, step in zip(shape, zip(*strides, strict=True), strict=True):
        if size == 1:
            continue
        if sizes and steps[-1] == tuple(size * inner for inner in step):
            sizes[-1] *= size
            steps[-1] = step
        else:
            sizes.append(size)
            steps.append(step)
    return tuple(sizes), [tuple(step[view] for step in steps) for view in range(len(strides))]


_remembered = lru_cache(1024)  # a model asks the same few questions in every layer


@_remembered
def is_dense(shape: Shape, strides: Shape, itemsize: int) -> bool:
    return 0 in shape or merge_axes(shape, [strides])[1][0] in ((), (itemsize,))


@_remembered
def row_pitch(shape: Shape, strides: Shape) -> int:
    """The greatest number that divides the distance between any two rows."""
    return math.gcd(*(stride for size, stride in zip(shape[:-1], strides, strict=False) if size > 1))


@_remembered
def reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape, itemsize: int) -> Shape | None:
    """The strides that visit the same elements in the same order with `new_shape`, if there are any."""
    if 0 in shape:
        return dense_strides(new_shape, itemsize)
    sizes, (steps,) = merge_axes(shape, [strides])
    runs = list(zip(sizes, steps, strict=True))
    left, stride = 1, itemsize
    new_strides = []
    for size in reversed(new_shape):
        if left == 1 and size > 1:
            left, stride = runs.pop()
        if left % size:
            return None
        new_strides.append(stride)
        left, stride = left // size, stride * size
    return tuple(reversed(new_strides))
