"""Copy and concat of random views, against NumPy. The harness compares every byte, gaps and guards included."""

import math
from dataclasses import dataclass, replace

import numpy as np
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from bitlane import ops
from bitlane.harness.case import Case
from bitlane.harness.check import check
from bitlane.ops.concat import joined_shape
from bitlane.tensor import U8, Tensor

examples = settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])
dtypes = st.sampled_from(["f4", "u1", "f2", "V3", "f8"]).map(np.dtype)
words = st.sampled_from(["f4", "u1", "f2", "f8"]).map(np.dtype)


@st.composite
def shapes(draw):
    """Small ones of many axes, and ones of each kind that a fast path looks for."""
    small, medium, long = st.integers(1, 4), st.integers(100, 180), st.integers(1000, 2500)
    kinds = [st.tuples(medium, medium), st.tuples(long, st.integers(1, 8)), st.tuples(small, long, small)]
    kinds += [st.tuples(small, medium, medium), st.lists(st.integers(1, 5), min_size=1, max_size=6).map(tuple)]
    return draw(st.one_of(kinds))


@dataclass
class View:
    shape: tuple
    order: list  # of the axes in memory
    steps: list  # in elements; zero broadcasts
    gaps: list
    shift: int  # in bytes

    def of(self, make, dtype):
        axes = list(zip(self.shape, self.steps, self.gaps, strict=True))
        stored = [size * max(1, abs(step)) + gap for size, step, gap in axes]
        raw = make(math.prod(stored) * dtype.itemsize + self.shift)
        whole = replace(Tensor.dense(raw.buffer, tuple(stored[axis] for axis in self.order), dtype), offset=self.shift)
        view = whole.transpose(*np.argsort(self.order))[tuple(slice(None, None, step or 1) for step in self.steps)]
        return view.restrided(
            self.shape, tuple(s * bool(step) for s, step in zip(view.strides, self.steps, strict=True))
        )


@st.composite
def views(draw, shape, steps=(1, -1, 2, -3)):
    def mostly(usual, others):
        return draw(others) if draw(st.integers(0, 3)) == 3 else usual

    axes = range(len(shape))
    order = mostly(axes, st.permutations(axes)) if draw(st.booleans()) else draw(st.permutations(axes))
    per_axis = {"min_size": len(shape), "max_size": len(shape)}
    return View(
        shape,
        list(order),
        mostly([1] * len(shape), st.lists(st.sampled_from(steps), **per_axis)),
        mostly([0] * len(shape), st.lists(st.integers(0, 3), **per_axis)),
        mostly(0, st.integers(1, 15)),
    )


def sources(shape):
    return views(shape, steps=(1, -1, 0, 2, -3))


def assert_agrees(device, dtype, out, inputs, op):
    def build(on):
        operands = [view.of(lambda size: on.bits(size, dtype=U8), dtype) for view in inputs]
        op(operands, out.of(lambda size: Tensor.empty((size,), U8), dtype))

    outcome = check(Case("", "", build), device)
    assert outcome.status == "OK", outcome


@examples
@given(shape=shapes(), dtype=dtypes, data=st.data())
def test_copy_agrees_with_numpy(device, shape, dtype, data):
    new_shape = data.draw(st.one_of(st.just(shape), st.permutations(shape).map(tuple), st.just((math.prod(shape),))))
    source, out = data.draw(sources(shape)), data.draw(views(new_shape))
    assert_agrees(device, dtype, out, [source], lambda inputs, out: ops.copy(*inputs, out))


@examples
@given(shape=shapes(), dtype=dtypes, data=st.data())
def test_concat_agrees_with_numpy(device, shape, dtype, data):
    axis = data.draw(st.integers(-len(shape), -1))
    sizes = data.draw(st.permutations([shape[axis], *data.draw(st.lists(st.integers(0, 4), max_size=3))]))
    parts = [data.draw(sources((*shape[:axis], size, *shape[axis:][1:]))) for size in sizes]
    out = data.draw(views(joined_shape([part.shape for part in parts], axis)))
    assert_agrees(device, dtype, out, parts, lambda inputs, out: ops.concat(inputs, axis, out))


@examples
@given(planes=st.integers(1, 2), rows=st.integers(2100, 2500), dtype=words, data=st.data())
def test_short_rows_agree_with_numpy(device, planes, rows, dtype, data):
    widths = data.draw(st.lists(st.integers(1, 5), min_size=1, max_size=3))
    parts = [data.draw(sources((planes, rows, width))) for width in widths]
    out = View((planes, rows, sum(widths)), [0, 1, 2], [1, 1, 1], [0, data.draw(st.integers(0, 2)), 0], 0)
    assert_agrees(device, dtype, out, parts, lambda inputs, out: ops.concat(inputs, 2, out))


@examples
@given(planes=st.integers(1, 2), rows=st.integers(112, 290), width=st.integers(112, 290), dtype=words, data=st.data())
def test_transposes_agree_with_numpy(device, planes, rows, width, dtype, data):
    gaps, sign = st.lists(st.integers(0, 3), min_size=3, max_size=3), data.draw(st.sampled_from([1, -1]))
    state = data.draw(sources((planes, rows, data.draw(st.integers(0, 4)))))
    tokens = View((planes, rows, width), [0, 2, 1], [1, 1, sign], data.draw(gaps), 0)
    out = View(joined_shape([state.shape, tokens.shape], 2), [0, 1, 2], [sign, 1, 1], data.draw(gaps), 0)
    assert_agrees(device, dtype, out, [state, tokens], lambda inputs, out: ops.concat(inputs, 2, out))
