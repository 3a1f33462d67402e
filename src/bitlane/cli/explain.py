"""bitlane explain"""

import json
from typing import Annotated

from typer import Option

from bitlane.cli.model_options import Context, ModelOptions
from bitlane.cli.options import Json, with_option_groups
from bitlane.cli.output import printable
from bitlane.harness import explain as harness
from bitlane.harness import summary


@with_option_groups
def explain(
    options: ModelOptions,
    context: Context = None,
    everything: Annotated[bool, Option("--all", help="List every node, and why faster kernels refused it.")] = False,
    as_json: Json = False,
) -> None:
    """Load a model, and show its memory, its kernels, and why any op runs off its device."""
    runner = options.open(context)
    report = harness.explain(runner)
    if as_json:
        print(json.dumps(report, indent=2))
        return
    about = summary.contents(runner.file) | summary.sizes(runner.decoder)
    about |= {"device": str(runner.budget), "context": runner.context}
    lines = [*(harness.node_lines(report) if everything else ()), *summary.lines(about), *harness.summary_lines(report)]
    print(*map(printable, lines), sep="\n")
