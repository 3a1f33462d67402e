"""bitlane inspect"""

import json
from dataclasses import replace
from typing import Annotated

from typer import Argument, Option

from bitlane.cli.flags import require_one
from bitlane.cli.model_options import Context, ModelOptions
from bitlane.cli.options import Json, with_option_groups
from bitlane.cli.output import print_table, printable
from bitlane.harness import summary


@with_option_groups
def inspect(
    options: ModelOptions,
    name: Annotated[str | None, Argument(metavar="MODEL", help="As -m.", show_default=False)] = None,
    context: Context = None,
    everything: Annotated[bool, Option("--all", help="List every key and tensor.")] = False,
    as_json: Json = False,
) -> None:
    """Show what a file holds, the memory that it needs, and whether it runs here. No weights are read."""
    require_one("MODEL", name, "-m", options.model)
    file = replace(options, model=options.model if name is None else name).file()
    report = summary.contents(file) | summary.prospects(file, options.settings(context))
    if as_json:
        print(json.dumps(report | {"metadata": file.metadata}, indent=2))
        return
    if everything:
        print_table(("key", "value"), ((key, _short(value)) for key, value in file.metadata.items()))
        print()
    tensors = report["tensors"] if everything else summary.folded(report["tensors"])
    print_table(
        ("tensor", "shape", "type"), ((t["name"], " x ".join(map(str, t["shape"])), t["type"]) for t in tensors)
    )
    print("", *map(printable, summary.lines(report)), sep="\n")


def _short(value: object) -> str:
    if isinstance(value, list) and len(value) > 8:
        return f"{len(value):,} items: {value[:3]!r:.50}"
    return text if len(text := repr(value)) <= 70 else f"{text:.67}..."
