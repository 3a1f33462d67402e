"""The list of commands, and how a failure reaches the user."""

import gc
import io
import logging
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

from bitlane.cli.bench import bench
from bitlane.cli.convert import convert
from bitlane.cli.devices import devices
from bitlane.cli.explain import explain
from bitlane.cli.flags import BadFlag, WholeWordCommand, show_version
from bitlane.cli.inspect import inspect
from bitlane.cli.output import printable
from bitlane.cli.perf_ops import perf_ops
from bitlane.cli.perplexity import perplexity
from bitlane.cli.profile import profile
from bitlane.cli.run import run
from bitlane.cli.serve import serve
from bitlane.cli.test_ops import test_ops
from bitlane.errors import BitlaneError

BAD_FLAG, INTERRUPTED = 2, 130  # as typer's own statuses

app = typer.Typer(
    help="Runs GGUF weights, still packed, at the speed of memory.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (run, serve, bench, perplexity, inspect, explain, profile, convert, devices, test_ops, perf_ops):
    app.command(cls=WholeWordCommand)(command)


@app.callback()
def _common(
    version: Annotated[bool, typer.Option("--version", callback=show_version, help="Show the version.")] = False,
) -> None:
    pass


def main() -> None:
    gc.freeze()  # sweeping the imported modules, at exit above all, costs a tenth of a second
    warnings = logging.StreamHandler()
    warnings.setFormatter(logging.Formatter("bitlane: %(message)s"))
    logging.getLogger("bitlane").addHandler(warnings)
    if sys.stdout is None:
        sys.exit("bitlane: standard output is closed; send it to a file, or to /dev/null")
    sys.stdin = sys.stdin or Path(os.devnull).open()  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A model may say what the locale cannot, and typer must meet a closed pipe before Python's exit does.
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        app(prog_name="bitlane")
    except BadFlag as error:
        print(f"bitlane: {printable(str(error))}", file=sys.stderr)
        sys.exit(BAD_FLAG)
    except (BitlaneError, OSError) as error:
        sys.exit(f"bitlane: {printable(str(error))}")
    except MemoryError:
        sys.exit("bitlane: out of memory; free some, or use a smaller model or fewer tokens")
    except SystemExit as exited:
        if exited.code == INTERRUPTED:
            os._exit(INTERRUPTED)  # without waiting for the threads that compile kernels or load weights
        raise
