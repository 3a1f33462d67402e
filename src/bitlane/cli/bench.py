"""bitlane bench"""

import json
from dataclasses import asdict
from enum import StrEnum, auto
from typing import Annotated

from typer import Option

from bitlane.cli.model_options import ModelOptions, with_model_options
from bitlane.cli.output import print_table
from bitlane.engine import Model
from bitlane.errors import BitlaneError
from bitlane.harness import bench as harness
from bitlane.progress import track


class Output(StrEnum):
    MD = auto()
    JSON = auto()


@with_model_options
def bench(
    options: ModelOptions,
    prompts: Annotated[str, Option("-p", "--n-prompt", help="Prompt lengths, with commas; 0 is none.")] = "512",
    generations: Annotated[str, Option("-n", "--n-gen", help="Tokens to generate, likewise.")] = "128",
    depths: Annotated[str, Option("-d", "--n-depth", help="Tokens already in the context, likewise.")] = "0",
    sequences: Annotated[str, Option("-npl", "--n-parallel", help="Sequences at once, likewise.")] = "1",
    repetitions: Annotated[int, Option("-r", "--repetitions", min=1)] = 5,
    output: Annotated[Output, Option("-o", "--output")] = Output.MD,
) -> None:
    """Measure tokens a second, for reading a prompt (pp) and for generating (tg)."""
    lengths = [(n, 0) for n in _counts("-p", prompts) if n] + [(0, n) for n in _counts("-n", generations) if n]
    counts = [count for count in _counts("-npl", sequences) if count]
    tests = [harness.Test(*n, depth, count) for depth in _counts("-d", depths) for count in counts for n in lengths]
    if not tests:
        raise BitlaneError("there is nothing to measure; give -p or -n above 0, and -npl above 0")
    runner = options.open(max(test.context for test in tests), max(counts))
    model = Model(runner)
    results = [(test, harness.bench(model, test, repetitions)) for test in track(tests, "Measuring")]
    if output is Output.JSON:
        setup = {"model_filename": str(runner.file.path), "device": str(runner.budget), "n_ubatch": runner.micro_batch}
        figures = ("avg_ts", "stddev_ts", "samples_ts")
        print(
            json.dumps([setup | asdict(t) | {name: getattr(r, name) for name in figures} for t, r in results], indent=2)
        )
        return
    rows = []
    for test, result in results:
        traffic = f"{result.avg_ts * runner.bytes_a_token / 1e9:.1f}" if test.n_gen and test.n_parallel == 1 else ""
        rate = f"{result.avg_ts:.2f} ± {result.stddev_ts:.2f}"
        rows.append((runner.file.path.name, runner.budget, test, rate, traffic))
    print_table(("model", "device", "test", "t/s", "GB/s"), rows)


def _counts(flag: str, text: str) -> list[int]:
    if not all(part.strip().isdecimal() for part in text.split(",")):
        raise BitlaneError(f"{flag} is {text!r}; give whole numbers, with commas between them")
    return [int(part) for part in text.split(",")]
