"""Time repeated calls of concat and copy on tiny arrays, beside the array library's own."""

import argparse
import importlib
import statistics
from collections.abc import Callable

import bitlane as bl
from bitlane.backends import open_device
from bitlane.harness.timing import seconds_of_runs

CALLS = 1000


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library", choices=["numpy", "torch", "cupy"])
    parser.add_argument("--gpu", action="store_true", help="for torch")
    options = parser.parse_args()
    library = importlib.import_module(options.library)
    on_gpu = options.gpu or options.library == "cupy"
    device, where = open_device("cuda" if on_gpu else "cpu"), {"device": "cuda"} if options.gpu else {}
    state, token, out, flat = (
        library.arange(4 * width, dtype=library.float32, **where).reshape(4, width) for width in (3, 1, 4, 3)
    )

    flat[...] = 0

    def microseconds(call: Callable[[], object]) -> float:
        def run() -> None:
            for _ in range(CALLS):
                call()
            out.sum().item()  # waits for a GPU

        return statistics.median(seconds_of_runs(run, device)) / CALLS * 1e6

    calls = {
        f"{options.library}.concatenate(out=)": lambda: library.concatenate([state, token], axis=1, out=out),
        "bl.concat": lambda: bl.concat([token, state], axis=1),
        "bl.concat(out=)": lambda: bl.concat([token, state], axis=1, out=out),
        "bl.copy": lambda: bl.copy(state, flat),
    }
    print(f"{options.library} on {device} ({device.description})")
    for name, call in calls.items():
        print(f"{microseconds(call):6.2f} us  {name}")
    if out.tolist() != library.concatenate([token, state], axis=1).tolist() or flat.tolist() != state.tolist():
        raise SystemExit("a result is wrong")


if __name__ == "__main__":
    main()
