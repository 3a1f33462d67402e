"""Time each fast copy path against the general one, from 1 to 8192 channels, wherever its gate takes the work.

Prints the general path's time over the fast path's, so that a figure under 1 is a loss; `-` marks a refusal.
"""

import argparse
import re
from collections.abc import Callable

import numpy as np

from bitlane.backends import Device, open_device
from bitlane.harness.case import Case, Inputs
from bitlane.harness.cases.copies import concat, conv_input, copy, dense, gapped, transposed
from bitlane.harness.check import check, link
from bitlane.harness.timing import Ratio, Rotation, Timed, abba
from bitlane.tensor import DType
from bitlane.tensor.moves import Path

CHANNELS = (1, 2, 4, 8, 16, 31, 32, 33, 64, 128, 256, 512, 1024, 2048, 4096, 8192)
FAST_PATHS = [path for path in Path if path is not Path.GENERAL]
MOST_COPIES, BYTES_A_RUN, MOST_CALLS = 8, 1 << 24, 64

FAMILIES: dict[str, Callable[[int, DType], Case]] = {
    **{
        f"(c, 3) + transposed ({tokens}, c)": lambda c, dtype, tokens=tokens: conv_input(c, tokens, dtype=dtype)
        for tokens in (1, 4, 13, 16, 32, 512)
    },
    "transposed (c, 512)": lambda c, dtype: copy((512, c), transposed, dtype=dtype),
    **{
        f"(c, {width}) at stride {width + 1}": lambda c, dtype, width=width: copy((c, width), gapped, dtype=dtype)
        for width in (3, 15, 32, 513)
    },
    "(c, 512) + (11, 512)": lambda c, dtype: concat(0, ((c, 512), dense), ((11, 512), dense), dtype=dtype),
}


def rivals(case: Case, device: Device) -> list[Timed]:
    """The fast path and the general one on the same operands, or nothing if there is only the general one."""
    drawn: list[np.ndarray] = []
    outcome = check(case, device, (), drawn)
    if outcome.status != "OK":
        raise SystemExit(f"{case}: {outcome.status}: {outcome.detail}")
    if outcome.kernels == (Path.GENERAL,):
        return []
    nodes = Inputs(device, drawn).build(case)
    moved = nodes[0].bytes_moved()
    cold = Rotation.cold(moved, device)
    for _ in range(min(cold.copies, MOST_COPIES) - 1):
        nodes += Inputs(device, drawn).build(case)
    nodes *= max(1, min(MOST_CALLS, BYTES_A_RUN // moved) // len(nodes))
    return [Timed(link(nodes, device, disabled).run, len(nodes)) for disabled in ((), FAST_PATHS)]


def speedup(case: Case, device: Device, rounds: int) -> str:
    """A pair is timed by itself, as another size would leave the caches and the threads worse for one of the two."""
    if not (pair := rivals(case, device)):
        return "-"
    fast, general = abba(pair, device, rounds)
    return f"{Ratio.of(general, fast).median:.2f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-b", "--backend", default="auto")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-p", "--pattern", default="", help="only families whose name matches")
    parser.add_argument("--dtype", type=np.dtype, default="float32")
    parser.add_argument("--rounds", type=int, default=15, help="of A, B, B, A")
    options = parser.parse_args()
    device = open_device(options.backend, options.threads)
    print(f"{device} ({device.description}), {options.dtype}\n")
    print(f"| c = | {' | '.join(map(str, CHANNELS))} |\n| --- |{' ---: |' * len(CHANNELS)}")
    for name in filter(re.compile(options.pattern).search, FAMILIES):
        cells = (speedup(FAMILIES[name](c, options.dtype), device, options.rounds) for c in CHANNELS)
        print(f"| {name} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main()
