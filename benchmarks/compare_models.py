"""Bitlane beside llama.cpp on the same files, in the order llama.cpp, Bitlane, Bitlane, llama.cpp.

Prints a row of a Markdown table for each test, with the median tokens a second of each engine's runs, and the NMSE
of the logits that Bitlane's timed runs ended with, against llama.cpp's for the same tokens. The peer is llama-bench
for one sequence, and llama-batched-bench for more. Rows with a method's name time that call of the public model.
"""

import argparse
import json
import statistics
import subprocess
import time
from collections.abc import Iterator
from pathlib import Path

from llama_peer import last_logits

from bitlane.backends.host import default_threads
from bitlane.engine import Model, Settings, open_runner
from bitlane.engine.model import ready_model
from bitlane.harness.bench import Result, Test, bench, random_tokens
from bitlane.harness.check import nmse

# Both engines round activations to int8, and random layers amplify that: they differ by about 0.01 after 32 layers, and
# 0.15 after 64. Changing one earlier token gives 0.7 to 1.6.
BOUND = 0.3


def tests_of(args: argparse.Namespace) -> list[Test]:
    alone = [Test(prompt, 0, args.depth) for prompt in args.prompts] + [Test(0, args.generate, args.depth)]
    together = [Test(0, args.generate_each, args.prompt_each, count) for count in args.sequences]
    return [test for test in alone + together if test.n_prompt or test.n_gen]


def llama_cpp(args: argparse.Namespace, model: Model) -> Iterator[tuple[Test, float]]:
    """With flash attention on a GPU, and llama.cpp's own choice on a CPU."""
    runner = model._runner
    place = ["-ngl", args.gpu_layers or 99, "-fa", "on"] if runner.device.is_gpu else ["-ngl", 0]
    place += ["-t", args.threads, "--n-cpu-moe", args.n_cpu_moe, "-ctk", args.cache_type, "-ctv", args.cache_type]
    shared = ["-m", runner.file.path, *place, "-ub", runner.budget.micro_batch, "-b", 2048]

    def rows(program: str, *flags: object) -> Iterator[dict]:
        done = subprocess.run(list(map(str, [args.peer / program, *shared, *flags])), capture_output=True, check=True)
        return (json.loads(line) for line in done.stdout.splitlines() if line.startswith(b"{"))

    if any(args.prompts) or args.generate:
        sizes = ["-p", ",".join(map(str, args.prompts)), "-n", args.generate, "-d", args.depth]
        for row in rows("llama-bench", *sizes, "-r", args.repetitions, "-o", "jsonl"):
            yield from ((Test(row["n_prompt"], row["n_gen"], args.depth), rate) for rate in row["samples_ts"])
    if args.sequences:
        sizes = ["-npp", args.prompt_each, "-ntg", args.generate_each]
        sizes += ["-c", max(args.sequences) * (args.prompt_each + args.generate_each)]
        counts = ",".join(map(str, args.sequences * args.repetitions))
        for row in rows("llama-batched-bench", *sizes, "-npl", counts, "--output-format", "jsonl"):
            yield Test(0, row["tg"], row["pp"], row["pl"]), row["speed_tg"]


def timed_call(model: Model, sequences: int, length: int, max_tokens: int) -> tuple[float, list[int]]:
    """With default sampling. Returns the seconds, and the tokens that were read for the last sequence."""
    prompts = [random_tokens(model, length) for _ in range(sequences)]
    started = time.perf_counter()
    if sequences > 1:
        replies = model.generate_many(prompts, max_tokens=max_tokens)
    else:
        replies = [model.generate(*prompts, max_tokens=max_tokens)]
        "".join(replies[0])
    seconds = time.perf_counter() - started
    if any(reply.finish_reason != "length" for reply in replies):  # random weights met an end token
        return timed_call(model, sequences, length, max_tokens)
    return seconds, prompts[-1] + replies[-1].token_ids[:-1]


def public(model: Model, test: Test, repetitions: int) -> Result:
    """A prompt is timed to its first token. Generation is a whole call, less one that ends at the first tokens."""
    rates, length = [], test.n_prompt or test.n_depth or 1
    for _ in range(repetitions):
        first, tokens = timed_call(model, test.n_parallel, length, 1)
        if test.n_gen:
            whole, tokens = timed_call(model, test.n_parallel, length, 1 + test.n_gen)
        rates.append(test.n_parallel * test.n_gen / (whole - first) if test.n_gen else length / first)
    runner = model._runner  # The last sequence ends last, perhaps with few others left.
    return Result(rates, tokens, runner.logits_of_choice(runner.choices - 1), 0)


def bitlane(args: argparse.Namespace, model: Model) -> dict[tuple[Test, str], Result]:
    results = {}
    for test in tests_of(args):
        results[test, ""] = bench(model, test, args.repetitions)
        if not args.depth and not args.bench_only:
            method = "generate_many" if test.n_parallel > 1 else "generate"
            results[test, f", `{method}`"] = public(model, test, args.repetitions)
    return results


def compare(args: argparse.Namespace, path: Path) -> float:
    """Returns the greatest error."""
    settings = Settings(
        device=args.device,
        threads=args.threads,
        context=max(test.context for test in tests_of(args)) + 2,
        parallel=max(args.sequences, default=None),
        gpu_layers=args.gpu_layers,
        n_cpu_moe=args.n_cpu_moe,
        cache_type=args.cache_type,
        strict=True,
        draft=None,
    )
    with ready_model(open_runner(path, settings)) as model:
        before, first, second = list(llama_cpp(args, model)), bitlane(args, model), bitlane(args, model)
        peer, vocabulary = before + list(llama_cpp(args, model)), model._runner.decoder.vocabulary
    expected = last_logits(args.peer, path, (result.tokens for result in second.values()), vocabulary)
    errors = []
    for (test, method), logits in zip(second, expected, strict=True):
        theirs = statistics.median(rate for measured, rate in peer if measured == test)
        ours = statistics.median(first[test, method].samples_ts + second[test, method].samples_ts)
        errors.append(nmse(second[test, method].logits, logits))
        figures = f"{theirs:,.1f} | {ours:,.1f} | {ours / theirs:.2f} | {errors[-1]:.1e}"
        print(f"| {path.stem} | {test}{method} | {figures} |", flush=True)
    return max(errors)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--peer", type=Path, required=True, help="llama.cpp's bin folder, built for the device")
    parser.add_argument("--device", default="auto")
    parser.add_argument("-t", "--threads", type=int, default=default_threads())
    parser.add_argument("-ngl", "--gpu-layers", type=int)
    parser.add_argument("--n-cpu-moe", type=int, default=0)
    parser.add_argument("--cache-type", default="f16")
    parser.add_argument("-p", "--prompts", type=int, nargs="+", default=[512], help="0 is none")
    parser.add_argument("-n", "--generate", type=int, default=128, help="0 is none")
    parser.add_argument("-d", "--depth", type=int, default=0)
    parser.add_argument("-npl", "--sequences", type=int, nargs="+", default=[], help="counts above 1")
    parser.add_argument("-npp", "--prompt-each", type=int, default=128)
    parser.add_argument("-ntg", "--generate-each", type=int, default=64)
    parser.add_argument("-r", "--repetitions", type=int, default=3, help="in each of the four turns")
    parser.add_argument("--bench-only", action="store_true", help="leave out the public calls")
    args = parser.parse_args()
    print("| Model | Test | llama.cpp | Bitlane | Ratio | NMSE |\n| --- | --- | ---: | ---: | ---: | ---: |")
    if wrong := [path.name for path in args.models if compare(args, path) > BOUND]:
        raise SystemExit(f"the logits of {', '.join(wrong)} are wrong, so their speeds do not count")


if __name__ == "__main__":
    main()
