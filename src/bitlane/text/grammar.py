"""What the engine asks of anything that limits the tokens of a reply."""

from typing import Protocol, Self

import numpy as np
from numpy.typing import NDArray


class Constraint(Protocol):
    """One reply's place in a grammar. The engine calls `mask` and `advance` in turn, once for each token."""

    def __copy__(self) -> Self:
        """One that can go on from here by itself, to try a draft."""

    def mask(self) -> NDArray[np.int32] | None:
        """The tokens that may come next, or None for all. Token `id` is bit `id % 32` of word `id // 32`."""

    def advance(self, token_id: int) -> None:
        """Move past the chosen token. If either method raises BitlaneError, that ends this reply alone."""
