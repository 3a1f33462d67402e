"""Time mul_mat at every batch size, with cold weights, and find the size that loses most to a larger one."""

import argparse
import statistics
from collections.abc import Iterator

import numpy as np
from compare_ops import mul_mat_problems
from rivals import Bitlane

from bitlane import ops
from bitlane.backends import Device, open_device
from bitlane.graph import Arenas, Placer, Plan, Program
from bitlane.harness.cases.weights import BOUND
from bitlane.harness.check import nmse
from bitlane.harness.timing import seconds_of_runs
from bitlane.tensor import F32, Role, ceil_div

ROTATION_BYTES, RUNS = 150_000_000, 5
CHECKED = np.s_[:, ::31]  # of every token's result


def microseconds(device: Device, kind: str, m: int, k: int, most: int) -> Iterator[float]:
    """For each size from one token up."""
    (problem,) = mul_mat_problems([kind], [(m, k, k)], [most])
    (weight,), loader, arenas = problem.node.weights, Bitlane(device), Arenas()
    weights = [loader.weight(weight, copy) for copy in range(ceil_div(ROTATION_BYTES, weight.nbytes))]
    x = device.upload(open_device("reference").download(problem.node.x), Role.PORT)
    out = device.zeros((most, m), F32, Role.PORT)
    for n in range(1, most + 1):
        device.write(out.buffer.address, np.zeros(out.shape, F32))
        nodes = [ops.MulMat(outs=(out[:n],), weights=(each,), x=x[:n]) for each in weights]
        program = Program(Plan(nodes, Placer([device])), arenas)
        _, *seconds = seconds_of_runs(program.run, device, 1 + RUNS)
        if nmse(device.download(out[:n])[CHECKED], problem.expected[:n][CHECKED]) > BOUND:
            raise SystemExit(f"{kind} gives a wrong product for {n} tokens")
        yield statistics.median(seconds) / len(nodes) * 1e6


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("types", nargs="+")
    parser.add_argument("-b", "--backend", default="auto")
    parser.add_argument("--shape", type=int, nargs=2, default=(4096, 14336), metavar=("ROWS", "K"))
    parser.add_argument("--most", type=int, default=512, help="tokens")
    options = parser.parse_args(arguments)
    device = open_device(options.backend)
    print("| Type | Tokens | us | More tokens | us | Ratio |\n| --- | ---: | ---: | ---: | ---: | ---: |")
    for kind in options.types:
        us = np.fromiter(microseconds(device, kind, *options.shape, options.most), float)
        ratios = np.triu(us[:, None] / us, 1)
        few, more = np.unravel_index(ratios.argmax(), ratios.shape)
        print(f"| {kind} | {few + 1} | {us[few]:.1f} | {more + 1} | {us[more]:.1f} | {ratios.max():.2f} |", flush=True)


if __name__ == "__main__":
    main()
