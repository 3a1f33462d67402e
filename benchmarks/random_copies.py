"""Time concat and copy on random shapes, views, types and counts of inputs, each seen once, beside NumPy.

A call keeps up if it takes at most 3 times NumPy's time plus 10 us. A single call is too short to time, so each draw
is made at five neighbouring lengths, and the best time of each side counts. Every result is checked.

Where all inputs are transposed, np.concatenate returns a transposed result, and so has nothing to transpose. Bitlane's
is always in C order. Those draws are counted apart, and also beside NumPy making that same result.
"""

import argparse
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from itertools import permutations
from typing import NamedTuple

import ml_dtypes
import numpy as np

import bitlane as bl

SLOWEST, SLACK_US, LENGTHS = 3, 10, 5
TYPES = [np.dtype(kind) for kind in ("u1", "f2", "f4", "f4", "i4", "f8", "c16", ml_dtypes.bfloat16)]
CONVERSIONS = list(permutations([np.dtype(kind) for kind in ("f4", "f2", "i4", ml_dtypes.bfloat16)], 2))
VIEWS = ("dense", "dense", "offset", "gapped", "stepped", "reversed", "transposed", "broadcast")

Call = Callable[[], np.ndarray]


class Race(NamedTuple):
    name: str
    ours_us: float
    numpy_us: float

    @property
    def share_of_allowance(self) -> float:
        return self.ours_us / (SLOWEST * self.numpy_us + SLACK_US)


@dataclass
class Draws:
    rng: np.random.Generator
    most_elements: int

    def pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def count(self, most: float) -> int:
        return int(max(1, most) ** self.rng.random())

    def shape(self, most_elements: float) -> list[int]:
        shares = self.rng.dirichlet(np.ones(self.pick((1, 2, 2, 2, 3, 3, 4))))
        return [round(size) for size in self.count(most_elements) ** shares]

    def array(self, shape: list[int], dtype: np.dtype, view: str) -> np.ndarray:
        def dense(*sizes: int) -> np.ndarray:
            return np.resize(self.rng.integers(100, size=251).astype(dtype), sizes)

        *outer, last = shape
        skipped = self.rng.integers(1, 16)
        return {
            "dense": lambda: dense(*shape),
            "offset": lambda: dense(skipped + math.prod(shape))[skipped:].reshape(shape),
            "gapped": lambda: dense(*outer, skipped + last)[..., skipped:],
            "stepped": lambda: dense(*outer, 2 * last)[..., ::2],
            "reversed": lambda: dense(*shape)[::-1],
            "transposed": lambda: dense(*shape[::-1]).T,
            "broadcast": lambda: np.broadcast_to(dense(1, *shape[1:]), shape),
        }[view]()

    def concat(self) -> Iterator[tuple[str, Race]]:
        inputs = self.pick((2, self.count(16), self.count(2000)))
        shape, dtype = self.shape(self.most_elements / inputs), self.pick(TYPES)
        axis, kinds = self.rng.integers(len(shape)).item(), (self.pick(VIEWS), self.pick(VIEWS))
        views = [self.pick(kinds) for _ in range(inputs)]
        extents = self.rng.integers(shape[axis] // 2, shape[axis], inputs, endpoint=True) + 1
        problems = []
        for more in range(LENGTHS):
            shapes = [[*shape[:axis], extent + more, *shape[axis + 1 :]] for extent in extents.tolist()]
            problems.append([self.array(size, dtype, view) for size, view in zip(shapes, views, strict=True)])
        name = f"{inputs} x {shape} {dtype} on axis {axis}, {' and '.join(sorted(set(views)))}"
        ours = [partial(bl.concat, parts, axis=axis) for parts in problems]
        theirs = [partial(np.concatenate, parts, axis) for parts in problems]
        if all(call().flags.c_contiguous for call in theirs):
            yield "concat", race(name, ours, theirs)
            return
        in_c_order = [partial(_concatenate_in_c_order, call, call().shape, dtype) for call in theirs]
        plain, same_result = races(name, ours, theirs, in_c_order)
        yield "concat, where NumPy's result is transposed", plain
        yield "the same, with NumPy's in C order", same_result

    def copy(self) -> Iterator[tuple[str, Race]]:
        shape = self.shape(self.most_elements)
        types = self.pick(CONVERSIONS) if self.rng.random() < 0.3 else (self.pick(TYPES),) * 2
        views = self.pick(VIEWS), self.pick([view for view in VIEWS if view != "broadcast"])
        longest, ours, theirs = np.argmax(shape), [], []
        for _ in range(LENGTHS):
            shape[longest] += 1
            source = self.array(shape, types[0], views[0])
            ours.append(partial(bl.copy, source, self.array(shape, types[1], views[1])))
            theirs.append(partial(_copy_with_numpy, source, self.array(shape, types[1], views[1])))
        yield "copy", race(f"{shape} {views[0]} {types[0]} to {views[1]} {types[1]}", ours, theirs)


def _concatenate_in_c_order(concatenate: Callable[..., np.ndarray], shape: tuple[int, ...], dtype: np.dtype):
    return concatenate(out=np.empty(shape, dtype))


def _copy_with_numpy(source: np.ndarray, destination: np.ndarray) -> np.ndarray:
    destination[...] = source
    return destination


def best_us(calls: list[Call]) -> float:
    times = []
    for call in calls:
        started = time.perf_counter()
        call()
        times.append(time.perf_counter() - started)
    return min(times) * 1e6


def races(name: str, ours: list[Call], *peers: list[Call]) -> list[Race]:
    for call in peers[0]:  # so that neither side is the first to touch the operands
        call()
    ours_us, *peers_us = map(best_us, (ours, *peers))
    if not np.array_equal(ours[-1](), peers[0][-1]()):
        raise SystemExit(f"the result is wrong for {name}")
    return [Race(name, ours_us, peer_us) for peer_us in peers_us]


def race(name: str, ours: list[Call], theirs: list[Call]) -> Race:
    return races(name, ours, theirs)[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--draws", type=int, default=500, help="of each op")
    parser.add_argument("--most-elements", type=int, default=1 << 21)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    draws, groups = Draws(np.random.default_rng(options.seed), options.most_elements), defaultdict(list)
    for _ in range(options.draws):
        for group, result in (*draws.concat(), *draws.copy()):
            groups[group].append(result)
    for group, results in groups.items():
        ratios = [result.ours_us / result.numpy_us for result in results]
        shares = sorted(results, key=lambda result: -result.share_of_allowance)
        slow = [result for result in shares if result.share_of_allowance > 1]
        print(f"{group}: {len(results) - len(slow)} of {len(results)} keep up;", end=" ")
        print(f"the median takes {statistics.median(ratios):.2f} of NumPy's time")
        for result in slow or shares[:1]:
            print(f"  {result.ours_us:9.1f} us for {result.numpy_us:9.1f}  {result.name}")


if __name__ == "__main__":
    main()
