"""bitlane perf-ops"""

import json
from typing import Annotated

from typer import Option

from bitlane.backends import open_device
from bitlane.backends.hexagon.device import Hexagon
from bitlane.cli.op_options import Backend, Op, Pattern
from bitlane.cli.options import Disable, Json, Threads
from bitlane.graph.select import require_kernels
from bitlane.harness import perf
from bitlane.harness.timing import Bandwidth

Ab = Annotated[str | None, Option("--ab", metavar="KERNEL", help="Time with and without this kernel, as A, B, B, A.")]


def perf_ops(
    backend: Backend = "auto",
    op: Op = None,
    pattern: Pattern = None,
    ab: Ab = None,
    disable: Disable = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Time ops on a device with cold operands, and check their results."""
    from bitlane.harness import cases

    device, disabled = open_device(backend, threads), disable or []
    require_kernels([*disabled, ab] if ab else disabled, [device])
    if isinstance(device, Hexagon):
        head = f"{device} is emulated, so these are instruction packets, not times; the DMA engine's work is left out"
        chosen = cases.matching(cases.BENCHMARKS, op or "concat,copy", pattern)
        rows = (perf.count(case, device, disabled, ab) for case in chosen)
    else:
        chosen, bandwidth = cases.matching(cases.BENCHMARKS, op, pattern), Bandwidth(device)
        head = f"{device} ({device.description}) reads {bandwidth.best / 1e9:.1f} GB/s"
        rows = (perf.measure(case, device, bandwidth, disabled, ab) for case in chosen)
    if as_json:
        print(json.dumps(list(rows), indent=2))
        return
    print(head)
    for row in rows:
        print(_line(row), flush=True)


def _line(row: perf.Row) -> str:
    def cost(figures: perf.Row) -> str:
        return f"{figures['us']:.1f} us" if "us" in figures else f"{figures['packets']:,} packets"

    rate = f" {row['gb_per_s']:8.1f} GB/s {row['bandwidth_share']:4.0%}" if "us" in row else ""
    line = f"{cost(row):>18}{rate}  {row['op']} {row['case']}  [{', '.join(row['kernels'])}]"
    if without := row.get("without"):
        spread = f" ({row['speedup_low']:.2f} to {row['speedup_high']:.2f})" if "us" in row else ""
        line += f"  {row['speedup']:.2f}x{spread} against {cost(without)} [{', '.join(without['kernels'])}]"
    return line
