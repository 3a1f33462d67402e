"""Token ids as callers give them."""

from operator import length_hint
from typing import Any

import numpy as np

from bitlane.eager.libraries import LIBRARIES
from bitlane.errors import BitlaneError, PromptTooLong


def checked_ids(token_ids: Any, vocabulary: int, context: int | None = None) -> list[int]:
    """From any iterable or array of whole numbers. More than the `context` are refused before they are read."""
    if context is not None and (count := length_hint(token_ids)) > context:
        raise PromptTooLong(count, context)
    is_array = hasattr(token_ids, "__dlpack__")
    try:
        ids = LIBRARIES[type(token_ids)].to_numpy(token_ids) if is_array else np.array(list(token_ids))
    except (TypeError, ValueError):
        ids = np.array(None)
    if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu") or isinstance(token_ids, bytes):
        raise BitlaneError(f"expected token ids, not {token_ids!r:.40}; give a flat list of whole numbers")
    if (unknown := ids[(ids < 0) | (ids >= vocabulary)]).size:
        raise BitlaneError(f"token id {unknown[0]} is out of range; give ids from 0 to {vocabulary - 1}")
    return list(ids.tolist())
