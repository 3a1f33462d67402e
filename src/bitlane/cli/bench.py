"""bitlane bench"""

import csv
import json
import re
import sys
from dataclasses import asdict, replace
from itertools import product
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Option

from bitlane.cli.model_options import ModelOptions, context_set_by, listed
from bitlane.cli.options import with_option_groups
from bitlane.cli.output import print_table
from bitlane.engine import Model
from bitlane.errors import BitlaneError
from bitlane.harness import bench as harness
from bitlane.progress import track

Values = list[str] | None
Row = dict[str, Any]
# The settings that get a column if they vary, by their names in llama-bench's JSON.
SETTINGS = {"n_threads": "threads", "n_gpu_layers": "ngl", "n_cpu_moe": "ncmoe", "n_ubatch": "ub"}
SETTINGS |= {"type_k": "type_k", "type_v": "type_v"}


@with_option_groups
def bench(
    options: ModelOptions,
    model: Annotated[Values, Option("-m", "--model", help="GGUF files, or owner/repo[:QUANT].")] = None,
    repository: Annotated[Values, Option("-hf", "-hfr", "--hf-repo", help="The same, on the hub.")] = None,
    device: Annotated[Values, Option("--device", "-dev", help="Devices; a slash joins those of one run.")] = None,
    threads: Annotated[Values, Option("-t", "--threads", help="CPU threads.")] = None,
    gpu_layers: Annotated[Values, Option("-ngl", "--gpu-layers", "--n-gpu-layers", help="Layers on the GPU.")] = None,
    n_cpu_moe: Annotated[Values, Option("--n-cpu-moe", "-ncmoe", help="Layers whose experts stay on the CPU.")] = None,
    micro_batch: Annotated[Values, Option("-ub", "--ubatch-size", help="Tokens read at once.")] = None,
    type_k: Annotated[Values, Option("-ctk", "--cache-type-k", help="Types of the cached keys.")] = None,
    type_v: Annotated[Values, Option("-ctv", "--cache-type-v", help="Types of the cached values.")] = None,
    prompts: Annotated[Values, Option("-p", "--n-prompt", help="Prompt lengths, by default 512; 0 is none.")] = None,
    generations: Annotated[Values, Option("-n", "--n-gen", help="Tokens to generate, by default 128.")] = None,
    depths: Annotated[Values, Option("-d", "--n-depth", help="Tokens already in the context.")] = None,
    sequences: Annotated[Values, Option("-npl", "--n-parallel", help="Sequences at once.")] = None,
    synthetic_length: Annotated[
        float | None, Option("--spec-synth-len", min=1, max=17, help="Accept drafts blindly, this many tokens a round.")
    ] = None,
    repetitions: Annotated[int, Option("-r", "--repetitions", min=1)] = 5,
    output: Annotated[Literal["md", "json", "jsonl", "csv"], Option("-o", "--output")] = "md",
) -> None:
    """Measure tokens a second, for reading a prompt (pp) and for generating (tg).

    A flag that takes several values may be repeated, or have commas between them. Every combination is measured.
    """
    lengths = [(n, 0) for n in _counts("-p", prompts) or [512] if n]
    lengths += [(0, n) for n in _counts("-n", generations) or [128] if n]
    combinations = product(_counts("-d", depths) or [0], _counts("-npl", sequences) or [1], lengths)
    tests = [harness.Test(*length, depth, count, synthetic_length) for depth, count, length in combinations if count]
    if not tests:
        raise BitlaneError("there is nothing to measure; give -p or -n above 0, and -npl above 0")
    sources = [{"model": name} for name in listed(model)] + [{"repository": name} for name in listed(repository)]
    swept: dict[str, list[Any]] = {
        "device": [name.replace("/", ",") for name in listed(device)],
        "threads": _counts("-t", threads, least=-1),
        "gpu_layers": listed(gpu_layers),
        "n_cpu_moe": _counts("-ncmoe", n_cpu_moe),
        "micro_batch": _counts("-ub", micro_batch),
        "type_k": listed(type_k),
        "type_v": listed(type_v),
    }
    choices = [[{name: value} for value in values] for name, values in swept.items() if values]
    changes: list[Row] = [
        {k: v for part in parts for k, v in part.items()} for parts in product(sources or [{}], *choices)
    ]
    setups = [replace(options, **change) for change in changes]
    for setup in setups:  # a slip in the last must not cost the results of the others
        setup.settings(None), setup.file()
    rows: list[Row] = []
    try:
        for setup in setups:
            rows += _measure(setup, tests, repetitions)
    finally:
        if rows:
            _print(rows, output)


def _measure(options: ModelOptions, tests: list[harness.Test], repetitions: int) -> list[Row]:
    with context_set_by("-p, -n, -d, -npl"):
        runner = options.open(max(test.context for test in tests), max(test.n_parallel for test in tests))
    setup = {"model_filename": str(runner.file.path), "device": str(runner.budget), "n_threads": options.threads}
    setup |= {"n_gpu_layers": options.gpu_layers, "n_cpu_moe": options.n_cpu_moe, "n_ubatch": runner.micro_batch}
    setup |= {"type_k": options.type_k, "type_v": options.type_v}
    rows = []
    with Model(runner) as model:
        for test in track(tests, "Measuring"):
            result = harness.bench(model, test, repetitions)
            is_plain = test.n_gen and test.n_parallel == 1 and not result.rounds
            traffic = result.avg_ts * runner.bytes_a_token / 1e9 if is_plain else None
            figures = {name: getattr(result, name) for name in ("avg_ts", "stddev_ts", "samples_ts")}
            rows.append(setup | asdict(test) | figures | {"test": str(test), "gb_per_s": traffic})
    return rows


def _print(rows: list[Row], output: str) -> None:
    if output == "json":
        print(json.dumps(rows, indent=2))
    elif output == "jsonl":
        print(*map(json.dumps, rows), sep="\n")
    elif output == "csv":
        writer = csv.DictWriter(sys.stdout, list(rows[0]), lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)
    else:
        varied = [name for name in SETTINGS if len({row[name] for row in rows}) > 1]
        cells = (
            (
                *(Path(row["model_filename"]).name, row["device"], *(row[name] for name in varied), row["test"]),
                f"{row['avg_ts']:.2f} ± {row['stddev_ts']:.2f}",
                f"{row['gb_per_s']:.1f}" if row["gb_per_s"] else "",
            )
            for row in rows
        )
        print_table(("model", "device", *(SETTINGS[name] for name in varied), "test", "t/s", "GB/s"), cells)


def _counts(flag: str, values: Values, least: int = 0) -> list[int]:
    for text in (parts := listed(values)):
        if not re.fullmatch("-?[0-9]{1,18}", text) or int(text) < least:
            raise BitlaneError(f"{flag} has {text!r}; give whole numbers, with commas between them")
    return [int(text) for text in parts]
