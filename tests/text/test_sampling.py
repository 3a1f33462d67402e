import itertools
import math

import numpy as np
import pytest

from bitlane.errors import BitlaneError
from bitlane.text.sampling import Sampler

CHANCES = np.float32([0.15, 0.5, 0.05, 0.3])


def sampler(**options):
    return Sampler(**{"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 0} | options)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ({}, CHANCES),
        ({"temperature": 0.5}, CHANCES**2),
        ({"temperature": 0}, [0, 1, 0, 0]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 5, 0, 3]),
        ({"top_k": 99}, CHANCES),
        ({"top_p": 0.9}, [3, 10, 0, 6]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"min_p": 0.4}, [0, 5, 0, 3]),
        ({"top_k": 2, "top_p": 0.6}, [0, 1, 0, 0]),  # top-p is a share of what top-k left
        ({"top_p": 0.6, "min_p": 0.4}, [0, 5, 0, 3]),  # but not of what min-p leaves
        ({"top_p": 0.7, "temperature": 1e6}, [0, 1, 0, 1]),  # and temperature comes last
    ],
    ids=str,
)
def test_draws_follow_the_distribution(options, weights):
    choose = sampler(**options).choose_from_all
    shares = np.bincount([choose(np.log(CHANCES) + 100) for _ in range(1500)], minlength=4) / 1500
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.04)
    np.testing.assert_array_equal(shares > 0, np.array(weights) > 0)


@pytest.mark.parametrize(("top_k", "top_p", "min_p"), list(itertools.product([0, 1, 40], [0.9, 1], [0, 0.05])))
def test_both_ways_to_choose_agree(top_k, top_p, min_p):
    few, every = (sampler(temperature=0.8, top_k=top_k, top_p=top_p, min_p=min_p, seed=7) for _ in range(2))
    for logits in np.random.default_rng(0).normal(0, 2, (50, 500)).round(1).astype(np.float32):  # with ties
        ids = np.argsort(-logits, kind="stable")[: 64 if top_k else None].astype(np.int32)
        chosen = few.choose(logits[ids], ids)
        assert (type(chosen), chosen) == (int, every.choose_from_all(logits))


def test_only_the_same_seed_repeats():
    def draws(seed):
        return tuple(map(sampler(seed=seed).choose_from_all, np.zeros((20, 100), np.float32)))

    assert len({draws(1), draws(np.int64(1)), draws(2), draws(None), draws(None)}) == 4


def test_candidates_needed():
    needs = [sampler(**options).candidates_needed for options in ({"temperature": 0}, {"top_k": 40}, {})]
    assert needs == [1, 40, None]


@pytest.mark.parametrize("value", [math.nan, math.inf, -math.inf])
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite(value, temperature):
    logits = np.float32([value, 0])
    with pytest.raises(BitlaneError, match="NaN or infinite"):
        sampler(temperature=temperature).choose(logits, np.int32([0, 1]))
    with pytest.raises(BitlaneError, match="NaN or infinite"):
        sampler(temperature=temperature).choose_from_all(logits)


@pytest.mark.parametrize(
    ("name", "too_much"),
    [("temperature", math.inf), ("top_k", 1.5), ("top_p", 1.1), ("min_p", 2), ("seed", 0.5)],
)
def test_bad_options(name, too_much):
    for value in (too_much, -1, math.nan, "1", True):
        with pytest.raises(BitlaneError, match=f"{name} is"):
            sampler(**{name: value})
