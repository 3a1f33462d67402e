"""Cases for copy and concat."""

from bitlane.harness.case import Case

TESTS: list[Case] = []
BENCHMARKS: list[Case] = []
