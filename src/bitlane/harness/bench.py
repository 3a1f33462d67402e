"""Tokens a second, measured as llama-bench does: random tokens, one warm-up, and no sampling."""

import statistics
import time
from dataclasses import dataclass

import numpy as np

from bitlane.engine import Runner, buckets


@dataclass(frozen=True)
class Result:
    """The fields are named as in llama-bench."""

    n_prompt: int
    n_gen: int
    n_depth: int
    avg_ts: float
    stddev_ts: float
    samples_ts: list[float]

    @property
    def test(self) -> str:
        name = f"pp{self.n_prompt}" if self.n_prompt else f"tg{self.n_gen}"
        return f"{name} @ d{self.n_depth}" if self.n_depth else name


def random_tokens(runner: Runner, count: int, position: int) -> list[int]:
    return list(np.random.default_rng(position).integers(runner.decoder.vocabulary, size=count).tolist())


def read_random(runner: Runner, sizes: list[int], position: int) -> float:
    """Read batches of these sizes, fetching the best logits after each. Returns the seconds taken."""
    tokens = random_tokens(runner, sum(sizes), position)
    done, started = 0, time.perf_counter()
    for size in sizes:
        runner.start(tokens[done : done + size], position + done)
        runner.best()
        done += size
    return time.perf_counter() - started


def fill(runner: Runner, depth: int) -> None:
    """From a fresh state, read `depth` tokens, and make that the state that the latest snapshot restores."""
    runner.snapshots.forget_after(0)
    runner.snapshots.restore_latest()
    read_random(runner, list(buckets.cut(depth, runner.micro_batch)), 0)
    runner.snapshots.take(depth)


def bench(runner: Runner, n_prompt: int, n_gen: int, depth: int, repetitions: int) -> Result:
    """One of `n_prompt` and `n_gen` is zero. The runner must have been filled to `depth`."""
    sizes = list(buckets.cut(n_prompt, runner.micro_batch)) or [1] * n_gen

    def rate(sizes: list[int]) -> float:
        runner.snapshots.restore_latest()
        runner.wait()
        return sum(sizes) / read_random(runner, sizes, depth)

    rate(list(set(sizes)))
    rates = [rate(sizes) for _ in range(repetitions)]
    spread = statistics.stdev(rates) if repetitions > 1 else 0.0
    return Result(n_prompt, n_gen, depth, statistics.mean(rates), spread, rates)
