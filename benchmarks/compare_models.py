"""Bitlane beside llama.cpp on the same files, in the order llama.cpp, Bitlane, Bitlane, llama.cpp.

Prints a row of a Markdown table for each test, with the median tokens a second of each engine's runs.
"""

import argparse
import json
import statistics
import subprocess
from collections import defaultdict
from pathlib import Path

from bitlane.engine import Model, Runner, Settings, open_runner
from bitlane.harness import bench

Test = tuple[int, int]  # tokens to read, tokens to generate


def llama_cpp(args: argparse.Namespace, runner: Runner) -> dict[Test, list[float]]:
    """With flash attention on a GPU, and llama.cpp's own choice on a CPU."""
    place = ["-ngl", 99, "-fa", "on"] if runner.device.is_gpu else ["-ngl", 0, "-t", args.threads]
    sizes = ["-p", ",".join(map(str, args.prompts)), "-n", args.generate, "-d", args.depth]
    batch = ["-ub", runner.budget.micro_batch, "-b", max(2048, runner.budget.micro_batch)]
    command = [args.llama_bench, "-m", runner.file.path, *place, *sizes, *batch, "-r", args.repetitions, "-o", "json"]
    rows = json.loads(subprocess.run(list(map(str, command)), capture_output=True, check=True).stdout)
    return {(row["n_prompt"], row["n_gen"]): row["samples_ts"] for row in rows}


def bitlane(args: argparse.Namespace, runner: Runner) -> dict[Test, list[float]]:
    bench.fill(runner, args.depth)
    tests = [*((prompt, 0) for prompt in args.prompts), (0, args.generate)]
    return {test: bench.bench(runner, *test, args.depth, args.repetitions).samples_ts for test in tests}


def generate_rate(args: argparse.Namespace, runner: Runner) -> float:
    """Real `generate`, with default sampling and decoding to text."""
    model, rates = Model(runner), []
    for seed in range(args.repetitions):
        bench.fill(runner, 0)
        for _ in model.generate(f"{seed} words", max_tokens=args.generate, seed=seed):
            pass
        rates.append(model._speeds.tokens / model._speeds.seconds)
    return statistics.median(rates)


def compare(args: argparse.Namespace, path: Path) -> None:
    context = args.depth + max(*args.prompts, args.generate) + 16
    runner = open_runner(path, Settings(device=args.device, threads=args.threads, context=context, strict=True))
    samples = {llama_cpp: defaultdict(list), bitlane: defaultdict(list)}
    for engine in (llama_cpp, bitlane, bitlane, llama_cpp):
        for test, rates in engine(args, runner).items():
            samples[engine][test] += rates
    for test in samples[bitlane]:
        theirs, ours = (statistics.median(samples[engine][test]) for engine in (llama_cpp, bitlane))
        name = bench.Result(*test, args.depth, ours, 0, []).test
        print(f"| {path.stem} | {name} | {theirs:,.1f} | {ours:,.1f} | {ours / theirs:.2f} |", flush=True)
    if not args.depth:
        print(f"| {path.stem} | generate | | {generate_rate(args, runner):,.1f} | |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--llama-bench", type=Path, required=True, help="built for the same device")
    parser.add_argument("--device", default="auto")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-p", "--prompts", type=int, nargs="+", default=[512])
    parser.add_argument("-n", "--generate", type=int, default=128)
    parser.add_argument("-d", "--depth", type=int, default=0)
    parser.add_argument("-r", "--repetitions", type=int, default=3, help="in each of the four turns")
    args = parser.parse_args()
    print("| Model | Test | llama.cpp | Bitlane | Ratio |\n| --- | --- | ---: | ---: | ---: |")
    for path in args.models:
        compare(args, path)


if __name__ == "__main__":
    main()
