"""bitlane test-ops"""

import json
from collections import Counter
from dataclasses import asdict

import typer

from bitlane.backends import open_device
from bitlane.cli.op_options import Backend, Op, Pattern
from bitlane.cli.options import Disable, Json, Threads
from bitlane.graph.select import require_kernels
from bitlane.harness.check import check


def test_ops(
    backend: Backend = "auto",
    op: Op = None,
    pattern: Pattern = None,
    disable: Disable = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Check ops on a device against their NumPy definitions."""
    from bitlane.harness import cases  # listing them would slow the start of every command

    device = open_device(backend, threads)
    require_kernels(disable or (), [device])
    rows = []
    for case in cases.matching(cases.TESTS, op, pattern):
        outcome = check(case, device, disable or ())
        rows.append({"op": case.op, "case": case.name, **asdict(outcome)})
        if not as_json:
            print(f"{outcome.status:4} {case}  [{', '.join(outcome.kernels)}]  {outcome.detail}", flush=True)
    counts = Counter(row["status"] for row in rows)
    summary = f"{device}: {counts['OK']} OK, {counts['FAIL']} FAIL, {counts['not supported']} not supported"
    print(json.dumps(rows, indent=2) if as_json else summary)
    raise typer.Exit(1 if counts["FAIL"] else 0)
