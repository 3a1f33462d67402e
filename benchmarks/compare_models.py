"""Bitlane beside llama.cpp on the same files, in the order llama.cpp, Bitlane, Bitlane, llama.cpp.

Prints a row of a Markdown table for each test, with the median tokens a second of each engine's runs, and the NMSE
of the logits that Bitlane's timed runs ended with, against llama.cpp's for the same tokens.
"""

import argparse
import json
import statistics
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
from llama_peer import last_logits

from bitlane.engine import Model, Runner, Settings, open_runner
from bitlane.harness import bench
from bitlane.harness.check import nmse

Test = tuple[int, int]  # tokens to read, tokens to generate
# Both engines round activations to int8, and random layers amplify that: they differ by about 0.01 after 32 layers, and
# 0.15 after 64. Changing one earlier token gives 0.7 to 1.6.
BOUND = 0.3


class Run(NamedTuple):
    rates: list[float]
    tokens: list[int]
    logits: np.ndarray  # after the last of them


def llama_cpp(args: argparse.Namespace, runner: Runner) -> dict[Test, list[float]]:
    """With flash attention on a GPU, and llama.cpp's own choice on a CPU."""
    place = ["-ngl", 99, "-fa", "on"] if runner.device.is_gpu else ["-ngl", 0, "-t", args.threads]
    sizes = ["-p", ",".join(map(str, args.prompts)), "-n", args.generate, "-d", args.depth]
    batch = ["-ub", runner.budget.micro_batch, "-b", max(2048, runner.budget.micro_batch)]
    command = [args.llama_bench, "-m", runner.file.path, *place, *sizes, *batch, "-r", args.repetitions, "-o", "json"]
    rows = json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)
    return {(row["n_prompt"], row["n_gen"]): row["samples_ts"] for row in rows}


def bitlane(args: argparse.Namespace, runner: Runner) -> dict[Test, Run]:
    bench.fill(runner, args.depth)
    runs = {}
    for test in [*((prompt, 0) for prompt in args.prompts), (0, args.generate)]:
        rates = bench.bench(runner, *test, args.depth, args.repetitions).samples_ts
        tokens = bench.random_tokens(runner, args.depth, 0) + bench.random_tokens(runner, sum(test), args.depth)
        runs[test] = Run(rates, tokens, runner.scores())
    return runs


def generate(args: argparse.Namespace, runner: Runner) -> Run:
    """Real `generate`, with default sampling and decoding to text."""
    model, rates = Model(runner), []
    for seed in range(args.repetitions):
        bench.fill(runner, 0)
        for _ in model.generate(f"{seed} words", max_tokens=args.generate, seed=seed):
            pass
        rates.append(model._speeds.tokens / model._speeds.seconds)
    return Run(rates, model._history._tokens, runner.scores())


def compare(args: argparse.Namespace, path: Path) -> float:
    """Returns the greatest error."""
    context = args.depth + max(*args.prompts, args.generate) + 16
    runner = open_runner(path, Settings(device=args.device, threads=args.threads, context=context, strict=True))
    before, first, second, after = (engine(args, runner) for engine in (llama_cpp, bitlane, bitlane, llama_cpp))
    rows = {
        bench.Result(*test, args.depth, 0, 0, []).test: (before[test] + after[test], [first[test], second[test]])
        for test in first
    }
    if not args.depth:
        rows["generate"] = (rows[f"tg{args.generate}"][0], [generate(args, runner)])
    sequences = (runs[0].tokens for _, runs in rows.values())
    expected = last_logits(args.llama_bench.parent, path, sequences, runner.decoder.vocabulary)
    errors = []
    for (name, (their_rates, runs)), logits in zip(rows.items(), expected, strict=True):
        theirs, ours = statistics.median(their_rates), statistics.median(rate for run in runs for rate in run.rates)
        errors.append(max(nmse(run.logits, logits) for run in runs))
        figures = f"{theirs:,.1f} | {ours:,.1f} | {ours / theirs:.2f} | {errors[-1]:.1e}"
        print(f"| {path.stem} | {name} | {figures} |", flush=True)
    return max(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--llama-bench", type=Path, required=True, help="built for the device, beside libllama.so")
    parser.add_argument("--device", default="auto")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-p", "--prompts", type=int, nargs="+", default=[512])
    parser.add_argument("-n", "--generate", type=int, default=128)
    parser.add_argument("-d", "--depth", type=int, default=0)
    parser.add_argument("-r", "--repetitions", type=int, default=3, help="in each of the four turns")
    args = parser.parse_args()
    print("| Model | Test | llama.cpp | Bitlane | Ratio | NMSE |\n| --- | --- | ---: | ---: | ---: | ---: |")
    if wrong := [path.name for path in args.models if compare(args, path) > BOUND]:
        raise SystemExit(f"the logits of {', '.join(wrong)} are wrong, so their speeds do not count")


if __name__ == "__main__":
    main()
