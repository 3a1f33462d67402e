"""Many clients on `bitlane serve` for a long time, a fifth of them disconnecting or sending bad requests.

Fails unless every good request is answered, those at temperature 0 exactly as when alone, and memory is level.
"""

import argparse
import json
import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import psutil
from compare_servers import PERSON, prompts_for
from servers import BITLANE_SERVE, Server, running

CONTEXT = 512
LEVEL = 1.05  # the most that memory may grow over the second half
BAD_BODIES = [
    b"{",
    b"[" * 10_000,
    json.dumps({"prompt": "a", "temperature": -1}),
    json.dumps({"prompt": [10**9]}),
    json.dumps({"prompt": [[1], [1] * 2 * CONTEXT]}),
    json.dumps({"prompt": "a", "json_schema": {"type": "none"}}),
]


def requests_for(path: Path) -> list[dict[str, Any]]:
    """Prompts of many lengths, which share their starts in groups."""
    generator, stems = random.Random(0), prompts_for(path, 300)(8)
    return [
        {
            "prompt": stem[: generator.randrange(1, 300)] + generator.choices(stem, k=generator.randrange(40)),
            "max_tokens": generator.randrange(1, 64),
            "json_schema": PERSON if generator.random() < 0.2 else None,
        }
        for stem in stems * 16
    ]


def behave(server: Server, request: dict[str, Any], alone: str, generator: random.Random) -> str:
    if generator.random() < 0.5:
        return "answered" if server.complete(request | {"temperature": 1}).usage else "FAILED: no usage"
    return "exact" if server.complete(request | {"temperature": 0}).text == alone else "FAILED: not as when alone"


def misbehave(server: Server, request: dict[str, Any], generator: random.Random) -> str:
    time.sleep(generator.random())
    with server.connect() as connection:
        if generator.random() < 0.5:
            connection.request("POST", "/v1/completions", generator.choice(BAD_BODIES))
            return "refused" if connection.getresponse().status == 400 else "FAILED: a bad request was no 400"
        body = json.dumps(request | {"max_tokens": None, "ignore_eos": True, "stream": generator.random() < 0.5})
        sent = body if generator.random() < 0.8 else body[: len(body) // 2]
        connection.request("POST", "/v1/completions", sent, {"Content-Length": str(len(body))})
        time.sleep(generator.random() * 3)
    return "disconnected"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--clients", type=int, default=256)
    parser.add_argument("--seconds", type=float, default=600)
    args = parser.parse_args()
    requests = requests_for(args.model)
    with running(
        *BITLANE_SERVE, "-m", args.model, "--device", args.device, "-t", args.threads, "-c", CONTEXT
    ) as server:
        cases = [(request, server.complete(request | {"temperature": 0}).text) for request in requests]
        deadline = time.monotonic() + args.seconds

        def client(index: int) -> Counter[str]:
            generator, outcomes = random.Random(index), Counter()
            while time.monotonic() < deadline:
                request, alone = generator.choice(cases)
                is_good = index % 5
                outcomes[
                    behave(server, request, alone, generator) if is_good else misbehave(server, request, generator)
                ] += 1
            return outcomes

        with ThreadPoolExecutor(args.clients) as pool:
            results, sizes = pool.map(client, range(args.clients)), []
            for _ in range(10):
                time.sleep(args.seconds / 10)
                sizes.append(psutil.Process(server.pid).memory_info().rss >> 20)
            outcomes = sum(results, Counter())
    print(f"{dict(outcomes)}\nresident MiB after each tenth: {sizes}")
    if any(outcome.startswith("FAILED") for outcome in outcomes) or sizes[-1] > LEVEL * sizes[4]:
        raise SystemExit("the server did not hold")


if __name__ == "__main__":
    main()
