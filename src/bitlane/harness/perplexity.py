"""Perplexity, scored as llama-perplexity does: the second half of each chunk, from a fresh state."""

import math
from collections.abc import Iterator

import numpy as np

from bitlane.engine import Model, Runner
from bitlane.errors import BitlaneError
from bitlane.text.tokenizer import Tokenizer


def running_perplexity(runner: Runner, text: str, chunks: int | None) -> Iterator[float]:
    """After each chunk, the perplexity of all so far. A chunk fills the runner's context."""
    tokenizer, length = Tokenizer.from_metadata(runner.file.metadata), runner.context
    tokens, bos = tokenizer.encode(text, special=False), tokenizer.encode("")
    if len(tokens) < length:
        raise BitlaneError(f"the text has {len(tokens)} tokens, and a chunk takes {length}; give more, or lower -c")
    model, losses = Model(runner), list[float]()
    for start in range(0, len(tokens) - length + 1, length)[:chunks]:
        chunk = bos + tokens[start + len(bos) : start + length]
        for logits, target in zip(model.logits(chunk)[length // 2 : -1], chunk[length // 2 + 1 :], strict=True):
            gaps = logits - logits.max()
            losses.append(math.log(np.exp(gaps).sum(dtype=np.float64)) - float(gaps[target]))
        yield math.exp(sum(losses) / len(losses))
