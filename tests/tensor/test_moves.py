"""The copy planner, with no device."""

import numpy as np
import pytest

from bitlane.tensor import F16, F32, U8, Tensor
from bitlane.tensor.moves import Axis, Move, Path, plan_concat, plan_copy


def empty(*shape, dtype=F32):
    return Tensor.empty(shape, dtype)


def only_move(out, source):
    (stage,) = plan_copy(out, source)
    (move,) = stage.moves
    return move


def offsets(view):
    indices = np.indices(view.shape).reshape(view.ndim, -1)
    return (view.offset + np.dot(view.strides, indices)).tolist()


def pairs(moves):
    return sorted(pair for move in moves for pair in zip(offsets(move.to), offsets(move.source), strict=True))


@pytest.mark.parametrize(
    ("out", "source", "path", "shape"),
    [
        (empty(4, 5, 6), empty(120), Path.BLOCK, (120,)),
        (empty(4, 5).T, empty(4, 5).T, Path.BLOCK, (20,)),
        (empty(4, 5)[::-1, ::-1], empty(4, 5)[::-1, ::-1], Path.BLOCK, (20,)),
        (empty(2, 9, 1024)[:, :8], empty(2, 8, 1024), Path.BLOCK, (2, 8192)),
        (empty(3, 4, 20), empty(3, 4, 21)[..., 1:], Path.ROWS, (12, 20)),
        (empty(40, 50), empty(50, 40).T, Path.TRANSPOSE, (40, 50, 1)),
        (empty(50, 40).T, empty(40, 50), Path.TRANSPOSE, (50, 40, 1)),
        (empty(40, 50, 2), empty(50, 40, 2).transpose(1, 0, 2), Path.TRANSPOSE, (40, 50, 2)),
        (empty(40, 50), empty(40, 100)[:, ::2], Path.GENERAL, (2000, 1)),
        (empty(40, 50, dtype=F16), empty(40, 50), Path.GENERAL, (2000,)),
        (empty(), empty(1, 1), Path.BLOCK, (1,)),
    ],
    ids=str,
)
def test_axes_are_merged_and_classified(out, source, path, shape):
    move = only_move(out, source)
    assert (move.path, move.to.shape, move.source.shape) == (path, shape, shape)
    assert pairs([move]) == sorted(zip(offsets(out[None]), offsets(source[None]), strict=True))


def test_a_reshape_is_one_move_if_the_shapes_have_a_common_refinement():
    assert only_move(empty(12, 6)[:, :5], empty(4, 16)[:, :15]).to.shape == (4, 3, 5)


@pytest.mark.parametrize(
    ("out", "source"),
    [
        (empty(10, 22)[:, :21], empty(6, 36)[:, :35]),
        (empty(8, dtype=F16), empty(9)[:8].restrided((8,), (4,), 1)),
        (empty(512, 512, dtype=F16), empty(512, 512).T),
    ],
    ids=["no common refinement", "unaligned conversion", "large transposed conversion"],
)
def test_what_one_move_cannot_do_goes_through_a_dense_transient(out, source):
    first, second = (stage.moves[0] for stage in plan_copy(out, source))
    assert (first.source.buffer, first.to.buffer, second.to.buffer) == (source.buffer, second.source.buffer, out.buffer)
    assert first.to.is_dense


def test_words_are_as_wide_as_the_run_and_the_addresses_allow():
    move = only_move(empty(5, 24, dtype=U8), empty(5, 32, dtype=U8)[:, 2:26])
    assert (move.word, move.aligned_word) == (8, 2)
    assert move.axes(8) == [Axis(3, 8, 8), Axis(5, 24, 32)]


@pytest.mark.parametrize(("most_axes", "most_bytes"), [(2, 1 << 20), (8, 100), (3, 40)])
def test_pieces_fit_and_cover_the_move(most_axes, most_bytes):
    move = Move.between(empty(3, 2, 70, 2), empty(2, 70, 2, 3).T)
    pieces = list(move.pieces(most_axes, most_bytes))
    assert all(piece.to.ndim <= most_axes and piece.to.nbytes <= most_bytes for piece in pieces)
    assert pairs(pieces) == pairs([move])


def test_short_rows_name_the_source_of_each_column():
    state, tokens = empty(2, 100, 3), empty(2, 2, 100).transpose(0, 2, 1)
    (stage,) = plan_concat(empty(2, 100, 5), [state, tokens[..., :0], tokens], 2)
    assert len(stage.moves) == 2
    assert stage.short_rows.to.shape == (2, 100, 5)
    assert stage.short_rows.columns == (state[..., 0], state[..., 1], state[..., 2], tokens[..., 0], tokens[..., 1])


@pytest.mark.parametrize(("out", "width"), [(empty(100, 17), 14), (empty(100, 5)[:, :4], 1)], ids=["wide", "gapped"])
def test_other_rows_are_not_short_rows(out, width):
    (stage,) = plan_concat(out, [empty(100, 3), empty(100, width)], 1)
    assert stage.short_rows is None


def test_an_empty_array_needs_no_stage():
    assert plan_copy(empty(0, 3), empty(3, 0)) == plan_concat(empty(2, 0), [empty(1, 0)] * 2, 0) == []
