"""Arguments that the layer kernels share. kernels/gpu/layers/operands.h has their other side."""

from bitlane.backends.steps import Argument
from bitlane.tensor import F16, Tensor, round_up

VECTOR, VECTOR_BYTES = 4, 16  # of float32, in the widest access
TILE = 16  # the side of the square that a warp multiplies on tensor cores
STRIP, MATRIX_ALIGNMENT = 64, 1024


def rows(matrix: Tensor | None) -> Argument:
    return (matrix, matrix.step(0)) if matrix else (None, 0)


def heads(stack: Tensor | None) -> Argument:
    return (stack, stack.step(0), stack.step(1)) if stack else (None, 0, 0)


def cache(pages: Tensor | None) -> Argument:
    return (pages, pages.shape[1]) if pages else (None, 0)


def vector_width(*operands: Tensor | None) -> int:
    """How many neighbours a thread can move at once, in every row of every operand."""
    present = filter(None, operands)
    return VECTOR if all(x.row_alignment >= VECTOR_BYTES and x.shape[-1] % VECTOR == 0 for x in present) else 1


def matrix_bytes(height: int, width: int) -> int:
    """Of a Matrix in tiles.h."""
    return height * round_up(width, STRIP) * F16.itemsize
