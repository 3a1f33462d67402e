"""The batch sizes that have programs: 1, 2, 3, 4, 6, 8, 12, 16, 24 and so on, and the micro-batch itself.

A prompt is cut into them exactly. Padding would be simpler, but a recurrent state cannot ignore it.
"""

from collections.abc import Iterator


def largest_within(tokens: int, micro_batch: int) -> int:
    if tokens >= micro_batch:
        return micro_batch
    dropped = max(0, tokens.bit_length() - 2)
    return tokens >> dropped << dropped


def cut(tokens: int, micro_batch: int) -> Iterator[int]:
    while tokens > 0:
        yield (size := largest_within(tokens, micro_batch))
        tokens -= size


def every_size(micro_batch: int) -> list[int]:
    return sorted({largest_within(tokens, micro_batch) for tokens in range(1, micro_batch + 1)})
