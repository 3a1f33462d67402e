"""The time of a decode step by its rows, which are all of one sequence and each get a token, as in a round of drafts.

Other counts are padded up to the next that is listed. The first row's logits must not depend on the count.
"""

import argparse
import statistics
from pathlib import Path

from bitlane.engine import Runner, Settings, open_runner
from bitlane.engine.scheduler import Step
from bitlane.harness.timing import seconds_of_runs
from bitlane.ops import Family
from bitlane.ops.batch import FRESH, Span
from bitlane.text.sampling import Sampler

MOST_ROWS = 64


def measure(runner: Runner, rows: int, steps: int) -> tuple[float, bytes]:
    step, draws = Step(Family.DECODE, spans=[Span(0, rows, [0], FRESH, FRESH + 1)]), [Sampler().draw(0)] * rows

    def run() -> None:
        for _ in range(steps):
            runner.read(step, range(100, 100 + rows))
            runner.choose(range(rows), draws)

    _, *seconds = seconds_of_runs(run, runner.device, 4)
    return statistics.median(seconds) / steps, runner.logits_of_choice(0).tobytes()


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--steps", type=int, default=5, help="in each timed run")
    args = parser.parse_args(arguments)
    settings = Settings(device=args.device, context=MOST_ROWS, parallel=MOST_ROWS, state_slots=2, draft=None)
    for index, path in enumerate(args.models):
        runner = open_runner(path, settings)
        counts = runner.programs.sizes[Family.DECODE]
        if not index:
            print(f"| Model | 1 row, ms | {' | '.join(map(str, counts[1:]))} |\n| --- |{' ---: |' * len(counts)}")
        (one, *others), logits = zip(*(measure(runner, rows, args.steps) for rows in counts), strict=True)
        if len(set(logits)) > 1:
            raise SystemExit(f"the logits of {path.name} depend on the count of rows")
        print(f"| {path.stem} | {one * 1e3:.2f} | {' | '.join(f'{each / one:.2f}' for each in others)} |", flush=True)


if __name__ == "__main__":
    main()
