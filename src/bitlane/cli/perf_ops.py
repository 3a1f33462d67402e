"""bitlane perf-ops"""

import json

from bitlane.backends import open_device
from bitlane.cli.op_options import Backend, Op, Pattern
from bitlane.cli.options import Disable, Json, Threads
from bitlane.harness import cases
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
