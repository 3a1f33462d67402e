"""YaRN, against transformers."""

import numpy as np
import pytest
from transformers import Qwen3Config
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

import bitlane as bl
from bitlane import models
from bitlane.models.parameters import Parameters


def with_yarn(model, **keys):
    keys = {"type": "yarn", "factor": 4.0, "original_context_length": 128} | keys
    return model.set({f"rope.scaling.{key}": value for key, value in keys.items()}).save()


@pytest.mark.parametrize(
    ("keys", "config"),
    [
        ({}, {}),
        ({"original_context_length": None}, {"original_max_position_embeddings": 4096}),
        ({"yarn_truncate": False}, {"truncate": False}),
        ({"yarn_beta_fast": 8.0, "yarn_beta_slow": 2.0}, {"beta_fast": 8.0, "beta_slow": 2.0}),
        ({"yarn_attn_factor": 1.3}, {"attention_factor": 1.3}),
        ({"yarn_attn_factor": 0.8782488562869419}, {"attention_factor": 1.0}),
        ({"yarn_log_multiplier": 0.7}, {"mscale": 1.0, "mscale_all_dim": 0.7}),
    ],
    ids=str,
)
def test_frequencies_and_magnitude(draft, keys, config):
    rope = {"rope_type": "yarn", "rope_theta": 1e6, "factor": 4.0, "original_max_position_embeddings": 128} | config
    frequencies, magnitude = ROPE_INIT_FUNCTIONS["yarn"](Qwen3Config(head_dim=32, rope_parameters=rope), "cpu")
    p = Parameters(bl.read_gguf(with_yarn(draft("qwen3"), **keys)), 1)
    ours = models.build(p).layers[0].mixer.settings.rope
    np.testing.assert_allclose(ours.frequencies(p), frequencies, rtol=1e-5)
    assert ours.magnitude == pytest.approx(magnitude)
