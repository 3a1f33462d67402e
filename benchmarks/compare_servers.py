"""`bitlane serve` beside llama-server, under load on loopback.

Each client streams one completion after another. Every prompt is new random tokens, so no cache helps, and every reply
is checked for its length. Prints a row of a Markdown table for each model and number of clients: generated tokens a
second over all clients, with the reading of prompts included, and the 95th percentile of the time to the first token.
The last two columns are Bitlane's rate over that of `generate_many`, and its rate with a schema over that without.
"""

import argparse
import random
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import jsonschema
import numpy as np
from gguf import TokenType
from pydantic_core import from_json
from servers import BITLANE_SERVE, Completion, Server, running

import bitlane as bl

SAMPLING = {"temperature": 0.8, "top_k": 40, "top_p": 0.95, "min_p": 0.05}
WARM_UP_TOKENS = 16
# Every field is short, so the grammar's state changes with every token, and the list outlasts any reply.
PERSON = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "maxLength": 40},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "member": {"type": "boolean"},
    },
    "required": ["name", "age", "member"],
    "additionalProperties": False,
}
SCHEMA = {"type": "array", "items": PERSON, "minItems": 1000}

Prompts = Callable[[int], list[list[int]]]


class Load(NamedTuple):
    rate: float
    first_token_p95: float


Results = Iterator[tuple[str, int, Load]]  # each with its way of asking, and its clients


def prompts_for(path: Path, length: int) -> Prompts:
    types = bl.read_gguf(path).metadata["tokenizer.ggml.token_type"]
    ordinary, generator = [id for id, type in enumerate(types) if type == TokenType.NORMAL], random.Random(0)
    return lambda count: [generator.choices(ordinary, k=length) for _ in range(count)]


def requests_of(args: argparse.Namespace, clients: int) -> int:
    return clients * max(args.rounds, -(-args.requests // clients))


def warm_up_prompts(prompts: Prompts, clients: int) -> list[list[int]]:
    """One whole prompt, and a short one for each other client."""
    first, *others = prompts(clients)
    return [first, *(prompt[:WARM_UP_TOKENS] for prompt in others)]


def load(args: argparse.Namespace, server: Server, prompts: Prompts, clients: int, **fields: Any) -> Load:
    def ask(prompt: list[int], tokens: int = args.generate) -> Completion:
        reply = server.complete({"prompt": prompt, "max_tokens": tokens, **SAMPLING, **fields})
        if (reply.usage["prompt_tokens"], reply.usage["completion_tokens"]) != (len(prompt), tokens):
            raise SystemExit(f"asked for {len(prompt)} tokens in and {tokens} out, and got {reply.usage}")
        return reply

    with ThreadPoolExecutor(clients) as pool:
        list(pool.map(lambda prompt: ask(prompt, WARM_UP_TOKENS), warm_up_prompts(prompts, clients)))
        timed, started = prompts(requests_of(args, clients)), time.perf_counter()
        replies = list(pool.map(ask, timed))
        seconds = time.perf_counter() - started
    for reply in replies if "json_schema" in fields else ():
        jsonschema.validate(from_json(reply.text, allow_partial=True)[:-1], {"items": PERSON})
    waits = [reply.first_token_seconds for reply in replies]
    return Load(len(replies) * args.generate / seconds, float(np.percentile(waits, 95)))


def llama_cpp(args: argparse.Namespace, path: Path, prompts: Prompts) -> Results:
    """With a slot for each client, and without the copies of old prompts that it keeps by default."""
    place = ["-ngl", 0] if args.device.startswith("cpu") else ["-ngl", 99, "-fa", "on", "-ub", 2048]
    for clients in args.clients:
        sizes = ["-np", clients, "-c", clients * args.context, "--cache-ram", 0]
        with running(args.llama_server, "-m", path, "-t", args.threads, *place, *sizes) as server:
            yield "llama-server", clients, load(args, server, prompts, clients, ignore_eos=True)


def over_http(args: argparse.Namespace, path: Path, prompts: Prompts) -> Results:
    options = ["-m", path, "--device", args.device, "-t", args.threads, "-c", args.context, "-np", max(args.clients)]
    with running(*BITLANE_SERVE, *options) as server:
        for clients in args.clients:
            yield "bitlane serve", clients, load(args, server, prompts, clients, ignore_eos=True)
        for clients in args.clients if args.costs else ():
            yield "with a schema", clients, load(args, server, prompts, clients, json_schema=SCHEMA)


def in_process(args: argparse.Namespace, path: Path, prompts: Prompts) -> Results:
    sizes = {"context": args.context, "parallel": max(args.clients)}
    with bl.load(path, device=args.device, threads=args.threads, **sizes) as model:
        options = SAMPLING | {"logit_bias": dict.fromkeys(model.info.end_ids, -np.inf)}
        for clients in args.clients:
            model.generate_many(warm_up_prompts(prompts, clients), max_tokens=WARM_UP_TOKENS, **options)
            batches = [prompts(clients) for _ in range(requests_of(args, clients) // clients)]
            started = time.perf_counter()
            replies = [r for batch in batches for r in model.generate_many(batch, max_tokens=args.generate, **options)]
            rate = sum(reply.usage.completion_tokens for reply in replies) / (time.perf_counter() - started)
            yield "generate_many", clients, Load(rate, np.percentile([r.first_token_seconds for r in replies], 95))


def compare(args: argparse.Namespace, path: Path) -> None:
    """A way that was left out has NaN for its figures."""
    prompts, found = prompts_for(path, args.prompt), defaultdict(lambda: Load(np.nan, np.nan))
    for way in [over_http] + [llama_cpp] * bool(args.llama_server) + [in_process] * args.costs:
        for name, clients, result in way(args, path, prompts):
            found[name, clients] = result
            print(f"{name}, {clients}: {result.rate:,.1f} tokens/s, {result.first_token_p95:.3f} s", file=sys.stderr)
    for clients in args.clients:
        theirs, ours = found["llama-server", clients], found["bitlane serve", clients]
        rates = f"{theirs.rate:,.1f} | {ours.rate:,.1f} | {ours.rate / theirs.rate:.2f}"
        waits = f"{theirs.first_token_p95 * 1e3:,.0f} | {ours.first_token_p95 * 1e3:,.0f}"
        direct, constrained = found["generate_many", clients], found["with a schema", clients]
        costs = f"{ours.rate / direct.rate:.0%} | {constrained.rate / ours.rate:.0%}"
        print(f"| {path.stem} | {clients} | {rates} | {waits} | {costs} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="+", type=Path)
    parser.add_argument("--llama-server", type=Path, help="built for the device")
    parser.add_argument("--device", default="cuda")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--clients", type=int, nargs="+", default=[1, 8, 64])
    parser.add_argument("-p", "--prompt", type=int, default=1024)
    parser.add_argument("-n", "--generate", type=int, default=256)
    parser.add_argument("-r", "--rounds", type=int, default=2, help="requests of each client")
    parser.add_argument("--requests", type=int, default=4, help="of all clients, at least")
    parser.add_argument("--costs", action=argparse.BooleanOptionalAction, default=True, help="the last two columns")
    args = parser.parse_args()
    args.context = args.prompt + args.generate + 64
    titles = ["llama-server", "Bitlane", "Ratio", "Its first token, ms", "Ours", "Of generate_many", "With a schema"]
    print(f"| Model | Clients | {' | '.join(titles)} |\n| --- |{' ---: |' * (len(titles) + 1)}")
    for path in args.models:
        compare(args, path)


if __name__ == "__main__":
    main()
