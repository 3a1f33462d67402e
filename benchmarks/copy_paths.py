"""What fusion and each copy path are worth to a model: `bitlane bench` with each set of flags, in A/B/B/A order.

The timed runs' last logits must be bit-identical with and without a copy path.
"""

import argparse
import statistics
from collections import defaultdict
from dataclasses import replace
from itertools import product

from compare_models import BOUND

from bitlane.engine import Model, Settings, open_runner
from bitlane.harness.bench import Test, bench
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
    context = max(args.prompt, args.generate) + 2
    fused = Settings(device=args.device, threads=args.threads, context=context, strict=True)
    variants = {"none": fused, "--no-fuse": replace(fused, fuse=False)}
    variants |= {f"--no-fuse --disable {path}": replace(fused, fuse=False, disabled=[path]) for path in PATHS}
    models = {flags: Model(open_runner(args.model, settings)) for flags, settings in variants.items()}
    tests, rates, results = [Test(args.prompt, 0), Test(0, args.generate)], defaultdict(list), {}
    for turn, order in enumerate([models, reversed(models)]):
        for flags, test in product(order, tests):
            results[flags, test] = bench(models[flags], test, args.repetitions, seed=turn)
            rates[flags, test] += results[flags, test].samples_ts
    for (flags, test), actual in results.items():
        if flags == "none":  # it may have sampled other tokens
            is_right = nmse(actual.logits, models["--no-fuse"].logits(actual.tokens)[-1]) <= BOUND
        else:
            is_right = actual.logits.tobytes() == results["--no-fuse", test].logits.tobytes()
        if not is_right:
            raise SystemExit(f"the logits with the flags {flags!r} differ from those of --no-fuse")
    print(f"| Flags | pp{args.prompt} | tg{args.generate} |\n| --- | ---: | ---: |")
    for flags in models:
        print(f"| {flags} | {' | '.join(f'{statistics.median(rates[flags, test]):,.1f}' for test in tests)} |")


if __name__ == "__main__":
    main()
