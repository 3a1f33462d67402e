"""One user's tokens a second with and without a drafter, beside llama-server with the same files and options.

With --synthetic both engines accept drafts blindly, to that mean length of a round, which suits random weights.
Otherwise they answer ten prompts at temperature 0. Either way, Bitlane's real answers must be the same with and without
drafts.
"""

import argparse
import json
import statistics
from dataclasses import replace
from pathlib import Path

from servers import Server, running

from bitlane.engine import Model, Settings, open_runner
from bitlane.engine.model import ready_model
from bitlane.harness.bench import Test, bench, random_tokens

FUNCTION = """def read_settings(path):
    settings = {}
    with open(path) as file:
        for line in file:
            line = line.strip()
            if not line or line.startswith("#"):
                continue
            key, value = line.split("=", 1)
            settings[key.strip()] = value.strip()
    return settings"""
NOTICE = (
    "The library will be closed on Monday for repairs to the roof. Books that are due on that day may be returned on "
    "Tuesday without a fine. The reading room on the second floor stays closed until the end of the month, and its "
    "newspapers have moved to the entrance hall. We apologise for any inconvenience."
)
PROMPTS = {
    "code": [
        "Write a Python function that returns the n-th Fibonacci number, with a docstring.",
        "Write a Python class for a stack with push, pop and peek.",
        "Write a C function that reverses a string in place.",
        "Write a JavaScript function that removes duplicates from an array.",
    ],
    "prose": [
        "Explain why the sky is blue.",
        "Describe the water cycle to a child.",
        "What are the advantages of travelling by train?",
    ],
    "editing": [
        f"Rename the variable settings to options in this function, and change nothing else:\n\n{FUNCTION}",
        f"Add type annotations to this function:\n\n{FUNCTION}",
        f"Repeat this notice exactly, with Friday in place of Monday:\n\n{NOTICE}",
    ],
}
LLAMA_TYPES = {"MTP": "draft-mtp", "DFlash": "draft-dflash", "DSpark": "draft-dspark", "draft model": "draft-simple"}
CONTEXT, CHECKED_TOKENS = 1024, 32


def their_rate(server: Server, prompt: list[int], tokens: int, **options: object) -> tuple[int, float]:
    """The tokens after the first, and their seconds by its own clock."""
    with server.connect() as connection:
        connection.request("POST", "/completion", json.dumps({"prompt": prompt, "n_predict": tokens, **options}))
        timings = json.load(connection.getresponse())["timings"]
    return timings["predicted_n"], timings["predicted_ms"] / 1e3


def llama_server(args: argparse.Namespace, model: Model) -> list[object]:
    runner = model._runner
    place = ["-ngl", 99, "-ngld", 99, "-fa", "on"] if runner.device.is_gpu else ["-ngl", 0, "-t", args.threads]
    flags = ["--spec-type", LLAMA_TYPES.get(runner.drafter.NAME, "ngram-simple")]
    flags += ["-md", args.draft] * (args.draft not in ("auto", "ngram"))
    flags += ["--spec-draft-n-max", args.length] * bool(args.length)
    flags += ["--spec-synth-len", args.synthetic] * bool(args.synthetic)
    return [args.peer / "llama-server", "-m", args.model, "-c", CONTEXT, "-np", 1, *place, *flags]


def synthetic(args: argparse.Namespace, plain: Model, drafting: Model) -> None:
    test, prompt = Test(0, args.generate), random_tokens(plain, 8)
    if our_rate(plain, prompt, CHECKED_TOKENS)[1] != our_rate(drafting, prompt, CHECKED_TOKENS)[1]:
        raise SystemExit("drafting changed an answer")
    with running(*llama_server(args, drafting)) as server:
        _, *runs = (their_rate(server, [100 + run], args.generate, ignore_eos=True) for run in range(4))
    theirs = statistics.median(tokens / seconds for tokens, seconds in runs)
    without, result = bench(plain, test, 3), bench(drafting, replace(test, synthetic_length=args.synthetic), 3)
    before, ours = statistics.median(without.samples_ts), statistics.median(result.samples_ts)
    steps = before / ours * args.generate / result.rounds
    print("| Synthetic length | Plain | Drafting | A round, in plain steps | llama.cpp, drafting | Ratio |")
    print(f"| {args.synthetic:g} | {before:.1f} | {ours:.1f} | {steps:.2f} | {theirs:.1f} | {ours / theirs:.2f} |")


def our_rate(model: Model, prompt: list[int], tokens: int) -> tuple[tuple[int, float], list[int]]:
    reply = model.generate(prompt, max_tokens=tokens, temperature=0)
    ids, (_, first, ended) = reply.token_ids, reply._request.times
    return (len(ids) - (reply.finish_reason == "length"), ended - first), ids


def real(args: argparse.Namespace, plain: Model, drafting: Model) -> None:
    print("| Prompts | Plain | Drafting | Gain | llama.cpp, drafting | Ratio |")
    totals = []
    with running(*llama_server(args, drafting)) as server:
        for kind in args.kinds:
            runs = []
            for text in PROMPTS[kind]:
                prompt = plain.tokenize_chat([{"role": "user", "content": text}])
                (without, expected), (ours, ids) = (our_rate(m, prompt, args.generate) for m in (plain, drafting))
                if ids != expected:
                    raise SystemExit(f"drafting changed the answer to {text!r}")
                runs.append((without, ours, their_rate(server, prompt, args.generate, temperature=0)))
            print_rates(kind, runs)
            totals += runs
    print_rates("all", totals)


def print_rates(name: str, runs: list[tuple[tuple[int, float], ...]]) -> None:
    before, ours, theirs = (sum(n for n, _ in own) / sum(s for _, s in own) for own in zip(*runs, strict=True))
    print(
        f"| {name} | {before:.1f} | {ours:.1f} | {ours / before:.2f} | {theirs:.1f} | {ours / theirs:.2f} |", flush=True
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("draft", help="a file, ngram, or auto for the model's own MTP block")
    parser.add_argument("--peer", type=Path, required=True, help="llama.cpp's bin folder, built for the device")
    parser.add_argument("--device", default="auto")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("-n", "--generate", type=int, default=128)
    parser.add_argument("--length", type=int, help="of a draft; by default each engine's own")
    parser.add_argument("--synthetic", type=float)
    parser.add_argument("--kinds", nargs="+", choices=PROMPTS, default=list(PROMPTS))
    args = parser.parse_args()
    settings = Settings(device=args.device, threads=args.threads, context=CONTEXT, parallel=1, draft_max=args.length)
    prepare = Model if args.synthetic else ready_model  # bench warms up by itself
    plain, drafting = (prepare(open_runner(args.model, replace(settings, draft=each))) for each in (None, args.draft))
    (synthetic if args.synthetic else real)(args, plain, drafting)


if __name__ == "__main__":
    main()
