"""The counts of rows that have programs. A step is padded up to the next."""

from bisect import bisect_left

from bitlane.tensor import ceil_div

MOST_PROMPTS, ROWS_A_PROMPT = 32, 8  # in one pass; blocks for absent prompts cost a GPU a little


def decode_sizes(most: int) -> list[int]:
    """1, 2, 3, 4, 6, 8, 12, 16, 24 and so on."""
    return _sizes(1, most, per_doubling=2, finest=1)


def prefill_sizes(most: int, *, gpu: bool) -> list[int]:
    """A GPU takes as long over a few rows as over 16, and a CPU pays for every one."""
    return _sizes(16, most, per_doubling=4, finest=64) if gpu else _sizes(4, most, per_doubling=8, finest=16)


def _sizes(least: int, most: int, *, per_doubling: int, finest: int) -> list[int]:
    sizes, size = [], least
    while size < most:
        sizes.append(size)
        power_of_two = 1 << size.bit_length() - 1
        size += max(power_of_two // per_doubling, min(power_of_two, finest))
    return [*sizes, most]


def padded(rows: int, sizes: list[int]) -> int:
    return sizes[bisect_left(sizes, rows)]


def prompts_in(rows: int) -> int:
    """The spans of a prefill program."""
    return min(MOST_PROMPTS, ceil_div(rows, ROWS_A_PROMPT))
