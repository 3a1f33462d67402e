"""The cases that test-ops, perf-ops and the test suite share."""

import re
from collections.abc import Sequence

from bitlane.errors import BitlaneError
from bitlane.harness.case import Case
from bitlane.harness.cases import copies, layers, weights

TESTS = [*copies.TESTS, *weights.TESTS, *layers.TESTS]
BENCHMARKS = [*copies.BENCHMARKS, *weights.BENCHMARKS, *layers.BENCHMARKS]


def matching(cases: Sequence[Case], op: str | None, pattern: str | None) -> list[Case]:
    """`op` is a list of names with commas, in any letter case."""
    try:
        search = re.compile(pattern or "").search
    except re.error as error:
        raise BitlaneError(f"{pattern!r} is not a regular expression: {error}") from None
    found = [case for case in cases if (not op or case.op in op.lower().split(",")) and search(case.name)]
    if not found:
        raise BitlaneError(f"no case matches; the ops are {', '.join(sorted({case.op for case in cases}))}")
    return found
