"""Time Bitlane's ops beside ggml, NumPy and PyTorch in one run, in A/B/B/A order, and check every result.

    compare_ops.py copies --ggml LIBDIR --numpy --torch
    compare_ops.py mul_mat --ggml LIBDIR --types IQ3_S,Q4_K --batches 1-5,8,512 --shapes 4096x14336,9216x2560
    compare_ops.py mul_mat --ggml LIBDIR --numpy --types BF16 --batches 512 --shapes 2944x92/264
    compare_ops.py report a.json b.json --chart chart.svg

Operands rotate through more memory than the caches hold. A figure in brackets is that time over Bitlane's. Copies are
set beside two plain copies of as many bytes: the system's memcpy (one call, so one thread on a CPU), and Bitlane's own.
"""

import argparse
import json
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import report
from ggml_peer import Ggml
from rivals import Bitlane, Eager, Entry, NumPy, PyTorch, Rival

from bitlane import BitlaneError, ops
from bitlane.backends import Device, open_device
from bitlane.backends.device import host_view
from bitlane.harness import cases
from bitlane.harness.case import Inputs, random_weights
from bitlane.harness.cases.weights import BOUND, TYPES
from bitlane.harness.check import link, nmse
from bitlane.harness.timing import Bandwidth, Ratio, Rotation, abba
from bitlane.quants import FORMATS, Packed, weight_type
from bitlane.tensor import Role, Tensor

# A matrix is drawn from so many distinct rows, which makes checking the whole of a product cheap.
DISTINCT_ROWS = 127
PEER_BOUND = 1e-2  # only shows that a peer was given the same problem
HOT_CALLS, HOT_BYTES = 256, 1 << 26


class Problem(NamedTuple):
    name: str
    node: ops.Node  # with its operands in host memory
    expected: np.ndarray
    labels: dict[str, object]


def copy_problems(pattern: str | None) -> Iterator[Problem]:
    host = open_device("reference")
    for case in cases.matching(cases.BENCHMARKS, "copy,concat", pattern):
        (node,), (twin,) = (Inputs(host, []).build(case) for _ in range(2))
        link([twin], host).run()
        yield Problem(str(case), node, host.download(twin.out), {})


def plain_copy(node: ops.Node) -> ops.Copy:
    """Of as many bytes as `node` moves."""
    source = np.resize(np.arange(251, dtype=np.uint8), node.bytes_moved() // 2)
    return ops.Copy(host_view(np.zeros_like(source)), host_view(source))


@lru_cache(maxsize=1)
def _normals(tokens: int, stride: int) -> np.ndarray:
    return np.random.default_rng(0).standard_normal((tokens, stride), np.float32)


def mul_mat_problems(types: Sequence[str], shapes: Sequence[tuple[int, ...]], batches: list[int]) -> Iterator[Problem]:
    for m, k, stride in shapes:
        picks = np.random.default_rng(0).integers(DISTINCT_ROWS, size=m)
        for kind in (kind for kind in types if kind not in FORMATS or k % FORMATS[kind].block_weights == 0):
            blocks, values = random_weights(kind, (DISTINCT_ROWS, k))
            if kind == "NVFP4":  # no quantizer sets the top bit of a scale, and ggml on a GPU would take it for a sign
                blocks = blocks & np.resize(np.uint8([0x7F] * 4 + [0xFF] * 32), blocks.shape)
                values = FORMATS[kind].decode(blocks)
            buffer = replace(host_view(blocks[picks]).buffer, role=Role.WEIGHT)
            of_type = weight_type(kind)
            weight = Packed(buffer, of_type, (m, k)) if kind in FORMATS else Tensor.dense(buffer, (m, k), of_type)
            for n in batches:
                x = _normals(max(batches), stride)[:n]
                out = host_view(np.full((n, m), np.nan, np.float32))
                node = ops.MulMat(outs=(out,), weights=(weight,), x=host_view(x)[:, :k])
                name = f"{kind} {m}x{k} n={n}" + f" stride={stride}" * (stride != k)
                yield Problem(name, node, (x[:, :k] @ values.T)[:, picks], {"type": kind, "m": m, "k": k, "n": n})


def check(name: str, entry: Entry, problem: Problem) -> None:
    actual, expected = entry.result().reshape(problem.expected.shape), problem.expected
    if isinstance(problem.node, ops.MulMat):
        is_right = nmse(actual, expected) <= (BOUND if name == Bitlane.name else PEER_BOUND)
    elif name.startswith(Bitlane.name):
        is_right = actual.tobytes() == expected.tobytes()
    else:  # a peer may change a NaN's payload
        is_right = np.array_equal(actual, expected, equal_nan=True)
    if not is_right:
        raise BitlaneError(f"{name} gave a wrong result for {problem.name}")


def race(problem: Problem, rivals: Sequence[Rival], copiers: dict[str, Rival], rounds: int, hot: bool) -> report.Row:
    device, moved = rivals[0].device, problem.node.bytes_moved()
    rotation = Rotation(1, min(HOT_CALLS, 1 + HOT_BYTES // moved)) if hot else Rotation.cold(moved, device)
    with ExitStack() as cleanup:
        entries = {rival.name: entry for rival in rivals if (entry := rival.enter(problem.node, rotation, cleanup))}
        plain = {name: copier.enter(plain_copy(problem.node), rotation, cleanup) for name, copier in copiers.items()}
        measured = abba([entry.timed for entry in (entries | plain).values()], device, rounds)
        for name, entry in entries.items():
            check(name, entry, problem)
    seconds = dict(zip(entries | plain, measured, strict=True))
    return problem.labels | {
        "case": problem.name,
        "kernels": entries[Bitlane.name].timed.kernels,
        "bytes": moved,
        "us": {name: statistics.median(times) * 1e6 for name, times in seconds.items()},
        "ratio": {name: Ratio.of(times, seconds[Bitlane.name])._asdict() for name, times in seconds.items()},
    }


def measure(options: argparse.Namespace, device: Device) -> Iterator[report.Row]:
    rivals: list[Rival] = [Bitlane(device, options.disable)]
    rivals += [Eager(device)] if options.command == "copies" and not device.is_gpu else []
    rivals += [Ggml(device, options.ggml)] if options.ggml else []
    rivals += [NumPy(device)] if options.numpy else []
    rivals += [PyTorch(device)] if options.torch else []
    if options.command == "copies":
        problems = copy_problems(options.pattern)
        copiers = {"memcpy": (PyTorch if device.is_gpu else NumPy)(device), "plain copy": rivals[0]}
    else:
        problems, copiers = mul_mat_problems(options.types, options.shapes, options.batches), {}
    setup = {"device": f"{device} ({device.description})"}
    setup["columns"] = [rival.name for rival in rivals] + list(copiers)
    probe = Bandwidth(device)
    for problem in problems:
        yield race(problem, rivals, copiers, options.rounds, options.hot) | setup | {"bandwidth": probe.sample()}


def _types(text: str) -> list[str]:
    return {"all": TYPES, "quants": list(FORMATS)}.get(text) or text.upper().split(",")


def _batches(text: str) -> list[int]:
    ranges = (part.split("-") for part in text.split(","))
    return [n for bounds in ranges for n in range(int(bounds[0]), int(bounds[-1]) + 1)]


def _shapes(text: str) -> list[tuple[int, ...]]:
    shapes = ([int(size) for size in part.replace("/", "x").split("x")] for part in text.split(","))
    return [(m, k, *stride, k)[:3] for m, k, *stride in shapes]


def parse_arguments(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    commands = parser.add_subparsers(dest="command", required=True)
    copies, mul_mat, saved = (commands.add_parser(name) for name in ("copies", "mul_mat", "report"))
    for command in (copies, mul_mat):
        command.add_argument("-b", "--backend", default="auto")
        command.add_argument("-t", "--threads", type=int)
        command.add_argument("--ggml", type=Path, metavar="LIBDIR", help="the folder that holds libggml.so")
        command.add_argument("--numpy", action="store_true", help="on the CPU; OPENBLAS_NUM_THREADS sets its threads")
        command.add_argument("--torch", action="store_true")
        command.add_argument("--rounds", type=int, default=2, help="of A, B, B, A")
        command.add_argument("--hot", action="store_true", help="use one set of operands, which stays in the caches")
        command.add_argument("--disable", action="append", default=[], metavar="KERNEL", help="in Bitlane's program")
    copies.add_argument("-p", "--pattern", help="only cases whose name matches")
    mul_mat.add_argument("--types", type=_types, default="quants", help="with commas, or quants, or all")
    mul_mat.add_argument("--batches", type=_batches, default="1,8,512", help="such as 1-5,8,512")
    mul_mat.add_argument("--shapes", type=_shapes, default="4096x14336", help="ROWSxK, or ROWSxK/STRIDE_OF_X")
    saved.add_argument("files", type=Path, nargs="+", help="that --json wrote")
    for command in (copies, mul_mat, saved):
        command.add_argument("--json", type=Path, metavar="FILE", help="rewritten after every case")
        command.add_argument("--chart", type=Path, metavar="FILE.svg", help="mul_mat's speed over ggml's, by type")
    return parser.parse_args(arguments)


def main(arguments: Sequence[str] | None = None) -> None:
    options = parse_arguments(arguments)
    if options.command == "report":
        results = (row for file in options.files for row in json.loads(file.read_text()))
    else:
        results = measure(options, open_device(options.backend, options.threads))
    rows: list[report.Row] = []
    for row in results:
        rows.append(row)
        print(report.table_head(row) * (len(rows) == 1) + report.table_row(row), flush=True)
        if options.json:
            options.json.write_text(json.dumps(rows, indent=1))
    if options.chart:
        options.chart.write_text(report.chart(rows))


if __name__ == "__main__":
    try:
        main()
    except BitlaneError as error:
        raise SystemExit(f"compare_ops.py: {error}") from None
