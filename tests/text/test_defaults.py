import numpy as np
import pytest

from bitlane.text.defaults import sampling_defaults
from bitlane.text.sampling import Sampler, Sampling


def defaults(**keys):
    return sampling_defaults({f"general.sampling.{key}": value for key, value in keys.items()})


def test_keys_become_options(caplog):
    given = defaults(temp=0.5, top_k=-1, top_p=float(np.float32(0.95)), penalty_repeat=1.25, mirostat=0, mirostat_tau=5)
    assert given == {"temperature": 0.5, "top_k": 0, "top_p": 0.95, "repeat_penalty": 1.25}
    assert not caplog.records


@pytest.mark.parametrize(
    ("key", "value"),
    [("mirostat", 2), ("xtc_probability", 0.5), ("sequence", "temperature;top_k"), ("temp", "hot"), ("min_p", np.nan)],
)
def test_what_is_not_followed_is_named(caplog, key, value):
    assert defaults(**{key: value}) == {}
    assert f"general.sampling.{key}" in caplog.text


def test_a_suppressed_token_is_never_drawn(byte_level):
    options = sampling_defaults(byte_level(suppress_tokens=[3, 2, -1, 9999]))
    sampler = Sampler(Sampling(**options, temperature=0, logit_bias={2: 100}, presence_penalty=0.5))
    sampler.advance(0)
    assert sampler.draw(0).choose(np.arange(4, dtype=np.float32)) == 1
