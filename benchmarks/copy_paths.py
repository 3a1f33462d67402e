"""What fusion and each copy path are worth to a model: `bitlane bench` with each set of flags, in A/B/B/A order.

The timed runs' last logits must be bit-identical with and without a copy path.
"""

import argparse
import statistics
from collections import defaultdict
from dataclasses import replace

from compare_models import BOUND

from bitlane.engine import Settings, open_runner
from bitlane.harness import bench
from bitlane.harness.check import nmse

PATHS = ("tiled_transpose", "short_rows")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--device", default="auto")
    parser.add_argument("-t", "--threads", type=int)
    parser.add_argument("-p", "--prompt", type=int, default=2048)
    parser.add_argument("-n", "--generate", type=int, default=128)
    parser.add_argument("-r", "--repetitions", type=int, default=3, help="in each of the two turns")
    args = parser.parse_args(arguments)
    fused = Settings(device=args.device, threads=args.threads, context=max(args.prompt, args.generate), strict=True)
    variants = {"none": fused, "--no-fuse": replace(fused, fuse=False)}
    variants |= {f"--no-fuse --disable {path}": replace(fused, fuse=False, disabled=[path]) for path in PATHS}
    runners = {flags: open_runner(args.model, settings) for flags, settings in variants.items()}
    tests, rates, logits = [(args.prompt, 0), (0, args.generate)], defaultdict(list), {}
    for flags in [*runners, *reversed(runners)]:
        bench.fill(runners[flags], 0)
        for test in tests:
            rates[flags, test] += bench.bench(runners[flags], *test, 0, args.repetitions).samples_ts
            logits[flags, test] = runners[flags].scores()
    for (flags, test), actual in logits.items():
        expected = logits["--no-fuse", test]
        if not (nmse(actual, expected) <= BOUND if flags == "none" else actual.tobytes() == expected.tobytes()):
            raise SystemExit(f"the logits with the flags {flags!r} differ from those of --no-fuse")
    print(f"| Flags | pp{args.prompt} | tg{args.generate} |\n| --- | ---: | ---: |")
    for flags in runners:
        print(f"| {flags} | {' | '.join(f'{statistics.median(rates[flags, test]):,.1f}' for test in tests)} |")


if __name__ == "__main__":
    main()
