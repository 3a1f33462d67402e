"""The way to sample that a model's file recommends."""

import logging
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from bitlane.text.tokens import TokenList

PREFIX = "general.sampling."
# For each key, our option and its greatest value. As in llama.cpp, a value out of range means the nearest one.
_OPTIONS = {
    "temp": ("temperature", math.inf),
    "top_k": ("top_k", math.inf),
    "top_p": ("top_p", 1),
    "min_p": ("min_p", 1),
    "penalty_repeat": ("repeat_penalty", math.inf),
}
# The keys that do nothing unless another one turns their sampler on.
_DETAILS = ("mirostat_tau", "mirostat_eta", "xtc_threshold")
_ORDER = ["penalties", "top_k", "top_p", "min_p", "temperature"]

log = logging.getLogger("bitlane")


def sampling_defaults(metadata: Mapping[str, Any]) -> dict[str, Any]:
    """The file's values, as fields of `Sampling`. One warning names those that Bitlane cannot follow."""
    given = {key.removeprefix(PREFIX): value for key, value in metadata.items() if key.startswith(PREFIX)}
    defaults: dict[str, Any] = {}
    unused = []
    for key, value in given.items():
        if key in _OPTIONS and _is_usable(key, value):
            option, most = _OPTIONS[key]
            value = min(max(value, 0), most)
            defaults[option] = int(value) if key == "top_k" else float(str(np.float32(value)))  # 0.95, not 0.949999988
        elif not _does_nothing(key, value, given):
            unused.append(f"{PREFIX}{key:.40} = {value!r:.60}")
    if unused:
        log.warning(f"the model's file asks for {', '.join(unused)}, which Bitlane does not follow")
    if "tokenizer.ggml.suppress_tokens" in metadata:
        defaults["suppressed"] = TokenList(metadata).listed("suppress_tokens")
    return defaults


def _is_usable(key: str, value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 2**31 and (key != "penalty_repeat" or value > 0)


def _does_nothing(key: str, value: object, given: Mapping[str, Any]) -> bool:
    match key:
        case "mirostat" | "xtc_probability":
            return value == 0
        case "penalty_last_n":
            return bool(given.get("penalty_repeat", 1) == 1)
        case "sequence":
            return [name for name in str(value).split(";") if name in _ORDER] == _ORDER
    return key in _DETAILS
