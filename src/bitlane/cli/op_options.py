"""The options that test-ops and perf-ops share."""

from typing import Annotated

from typer import Option

Backend = Annotated[str, Option("-b", "--backend", "--device", help="The device to run on.")]
Op = Annotated[str | None, Option("-o", "--op", help="Only these ops, separated by commas.")]
Pattern = Annotated[
    str | None, Option("-p", "--pattern", help="Only cases whose name matches this regular expression.")
]
