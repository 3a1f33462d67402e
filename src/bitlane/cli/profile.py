"""bitlane profile"""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from bitlane.cli.model_options import ModelOptions, context_set_by
from bitlane.cli.options import Json, with_option_groups
from bitlane.cli.output import print_table
from bitlane.harness import profile as harness


@with_option_groups
def profile(
    options: ModelOptions,
    prompt: Annotated[int, Option("-p", "--n-prompt", min=1, help="Prefill tokens, up to a micro-batch.")] = 512,
    depth: Annotated[int, Option("-d", "--n-depth", min=0, help="Tokens already in the context.")] = 0,
    sequences: Annotated[int, Option("-npl", "--n-parallel", min=1, help="Replies in the decode step.")] = 1,
    trace: Annotated[Path | None, Option(dir_okay=False, help="Write a trace that Perfetto opens.")] = None,
    as_json: Json = False,
) -> None:
    """Time each kernel in a real prefill and a real decode step."""
    with context_set_by("-p, -d"):
        runner = options.open(depth + prompt, sequences)
    phases = harness.profile(runner, prompt, depth, sequences)
    if trace:
        trace.write_text(json.dumps(harness.trace_events(phases)))
    tables = {phase: harness.by_kernel(spans) for phase, spans in phases.items()}
    if as_json:
        print(json.dumps(tables, indent=2))
        return
    for phase, rows in tables.items():
        print(f"\n{phase} on {runner.budget}: {sum(row['ms'] for row in rows):.3f} ms\n")
        cells = (
            (r["kernel"], r["device"], r["calls"], f"{r['ms']:.3f}", f"{r['share']:.1%}", f"{r['GBps']:.1f}")
            for r in rows
        )
        print_table(("kernel", "device", "calls", "ms", "share", "GB/s"), cells)
