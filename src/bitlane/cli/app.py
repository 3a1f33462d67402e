"""The list of commands, and how a failure reaches the user."""

import sys

import typer

from bitlane.cli.perf_ops import perf_ops
from bitlane.cli.test_ops import test_ops
from bitlane.errors import BitlaneError

app = typer.Typer(
    help="Runs GGUF weights, still packed, at the speed of memory.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (test_ops, perf_ops):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="bitlane")
    except BitlaneError as error:
        sys.exit(f"bitlane: {error}")
