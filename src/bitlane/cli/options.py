"""The options that several commands share."""

from typing import Annotated

from typer import Option

Threads = Annotated[int | None, Option("-t", "--threads", help="CPU threads. By default, one a core.")]
Disable = Annotated[list[str] | None, Option("--disable", metavar="KERNEL", help="Do without this kernel. Repeatable.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]
