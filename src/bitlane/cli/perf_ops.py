"""bitlane perf-ops"""

import json
from collections.abc import Collection, Sequence

from bitlane.backends import open_device
from bitlane.backends.hexagon.device import Hexagon
from bitlane.cli.op_options import Backend, Op, Pattern
from bitlane.cli.options import Disable, Json, Threads
from bitlane.harness import cases
from bitlane.harness.case import Case
from bitlane.harness.packets import count_packets
from bitlane.harness.timing import measure_bandwidth, prepare


def perf_ops(
    backend: Backend = "auto",
    op: Op = None,
    pattern: Pattern = None,
    disable: Disable = None,
    threads: Threads = None,
    as_json: Json = False,
) -> None:
    """Time ops on a device with cold operands, and check their results."""
    device = open_device(backend, threads)
    if isinstance(device, Hexagon):
        _print_packets(device, cases.matching(cases.BENCHMARKS, op or "concat,copy", pattern), disable or (), as_json)
        return
    chosen = cases.matching(cases.BENCHMARKS, op, pattern)
    bandwidth = measure_bandwidth(device)
    if not as_json:
        print(f"{device} ({device.description}) reads {bandwidth / 1e9:.1f} GB/s")
    rows = []
    for case in chosen:
        (timed,) = prepare(case, device, [disable or ()])
        seconds = timed.measure()
        rate = timed.bytes_moved / seconds
        rows.append({"op": case.op, "case": case.name, "us": seconds * 1e6})
        if not as_json:
            figures = f"{seconds * 1e6:10.1f} us {rate / 1e9:8.1f} GB/s {rate / bandwidth:4.0%}"
            print(f"{figures}  {case}  [{', '.join(timed.kernels)}]", flush=True)
    if as_json:
        print(json.dumps(rows, indent=2))


def _print_packets(device: Hexagon, chosen: Sequence[Case], disabled: Collection[str], as_json: bool) -> None:
    if not as_json:
        print(f"{device} is emulated, so these are instruction packets, not times; the DMA engine's work is left out")
    rows = []
    for case in chosen:
        counted = count_packets(case, device, disabled)
        rows.append({"op": case.op, "case": case.name, **counted._asdict()})
        if not as_json:
            print(f"{counted.packets:12,} packets  {case}  [{', '.join(counted.kernels)}]", flush=True)
    if as_json:
        print(json.dumps(rows, indent=2))
