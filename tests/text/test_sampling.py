import math

import numpy as np
import pytest

from bitlane.errors import BitlaneError
from bitlane.ops.sample import NOT_FINITE
from bitlane.text.sampling import Sampler, Sampling

CHANCES = np.float32([0.15, 0.5, 0.05, 0.3])


def sampler(**options):
    return Sampler(Sampling(**{"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "seed": 0} | options))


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
    draw = sampler(**options).draw
    shares = np.bincount([draw(position).choose(np.log(CHANCES) + 100) for position in range(1500)], minlength=4) / 1500
    np.testing.assert_allclose(shares, np.divide(weights, sum(weights)), atol=0.04)
    np.testing.assert_array_equal(shares > 0, np.array(weights) > 0)


def test_a_draw_depends_on_the_seed_and_the_position_alone():
    def chances(seed, positions=range(20)):
        draw = sampler(seed=seed).draw
        return tuple(chance for _, chance in sorted((position, draw(position).chance) for position in positions))

    assert len({chances(1), chances(np.int64(1), range(19, -1, -1)), chances(2), chances(None), chances(None)}) == 4
    assert set(chances(1)).isdisjoint(chances(2))


def test_which_draws_suit_a_kernel():
    options = (
        {"temperature": 0},
        {"top_k": 64},
        {"top_k": 65},
        {},
        {"top_k": 9, "logit_bias": dict.fromkeys(range(5000), 1)},
    )
    assert [sampler(**given).draw(0).suits_a_kernel for given in options] == [True, True, False, False, False]


@pytest.mark.parametrize("logits", [[0, math.nan], [0, math.inf], [-math.inf, -math.inf]], ids=str)
@pytest.mark.parametrize("temperature", [0, 1])
def test_logits_that_are_not_finite(logits, temperature):
    assert sampler(temperature=temperature).draw(0).choose(np.float32(logits)) == NOT_FINITE


def test_a_mask_wins_over_any_bias():
    draw = sampler(logit_bias={0: 1e30}).draw(0)._replace(mask=np.int32([0b100]))
    assert draw.choose(np.log(CHANCES)) == 2


@pytest.mark.parametrize(
    ("name", "too_much"),
    [("temperature", math.inf), ("top_k", 1.5), ("top_p", 1.1), ("min_p", 2), ("seed", 0.5)],
)
def test_bad_options(name, too_much):
    for value in (too_much, -1, math.nan, "1", True):
        with pytest.raises(BitlaneError, match=f"{name} is"):
            sampler(**{name: value})
