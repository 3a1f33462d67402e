import pytest

from bitlane.harness.cases import TESTS
from bitlane.harness.check import check


@pytest.mark.parametrize("case", TESTS, ids=str)
def test_case_matches_its_definition(case, device):
    outcome = check(case, device)
    assert outcome.status == "OK", outcome
