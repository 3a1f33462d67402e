"""The seconds from starting `bitlane run` to its first token, after a run that warms the caches.

Each run must print the likeliest token of logits that are checked against llama.cpp's.

first_token.py model.gguf --peer BINDIR --device cuda
"""

import argparse
import statistics
import subprocess
import sys
import time
from pathlib import Path

from compare_models import BOUND
from llama_peer import last_logits

from bitlane.engine import Model, Settings, open_runner
from bitlane.harness.check import nmse

PROMPT = "Hello there"


def timed_run(path: Path, device: str) -> tuple[float, bytes]:
    flags = "-m", path, "--device", device, "-p", PROMPT, "-n", "1", "--temp", "0"
    started = time.perf_counter()
    with subprocess.Popen(
        [sys.executable, "-m", "bitlane", "run", *flags], stdin=subprocess.DEVNULL, stdout=subprocess.PIPE
    ) as run:
        first, seconds = run.stdout.read(1), time.perf_counter() - started
        return seconds, (first + run.stdout.read()).removesuffix(b"\n")


def expected_text(path: Path, device: str, peer: Path) -> bytes:
    with Model(open_runner(path, Settings(device=device, context=256, parallel=1, strict=True))) as model:
        tokens = model.tokenize_chat([{"role": "user", "content": PROMPT}])
        logits = model.logits(tokens)[-1]
        text = model.detokenize([int(logits.argmax())])
    (theirs,) = last_logits(peer, path, [tokens], len(logits))
    error, rank = nmse(logits, theirs), 1 + (theirs > theirs[logits.argmax()]).sum()
    print(f"{text!r} is llama.cpp's choice number {rank}, and the logits have an NMSE of {error:.1e}")
    if error > BOUND:
        raise SystemExit("the logits are wrong, so the time does not count")
    return text.encode()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer", type=Path, required=True, help="llama.cpp's bin folder, built for the device")
    parser.add_argument("--device", default="auto")
    parser.add_argument("-r", "--repetitions", type=int, default=5)
    args = parser.parse_args()
    seconds, texts = zip(*(timed_run(args.model, args.device) for _ in range(1 + args.repetitions)), strict=True)
    if set(texts) != {expected_text(args.model, args.device, args.peer)}:
        raise SystemExit(f"the runs printed {set(texts)}, so their time does not count")
    warm = seconds[1:]
    print(f"first token after {statistics.median(warm):.2f} s, from {min(warm):.2f} to {max(warm):.2f}")


if __name__ == "__main__":
    main()
