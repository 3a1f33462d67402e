"""What Ray costs and gives, with replicas of one CPU thread: `python ray_cluster.py python compare_replicas.py MODEL`.

Prints the median time to the first token of a lone short request, and generated tokens a second under load, for a plain
server and for one and two replicas. All must give the same answers at temperature 0.
"""

import argparse
import os
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from compare_servers import load, prompts_for
from ray_cluster import ADDRESS
from servers import BITLANE_SERVE, Server, running

LONE_REQUESTS, CHECKED_REQUESTS = 15, 4


def replicas_of(server: Server) -> int:
    with server.connect() as connection:
        connection.request("GET", "/metrics")
        return connection.getresponse().read().count(b"bitlane_queued_replies{")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("--replicas", type=int, nargs="+", default=[0, 1, 2], help="0 is a plain server")
    parser.add_argument("--clients", type=int, default=8, help="for each replica")
    parser.add_argument("-p", "--prompt", type=int, default=16)
    parser.add_argument("-n", "--generate", type=int, default=96)
    parser.add_argument("-r", "--rounds", type=int, default=1, help="requests of each client")
    args = parser.parse_args(namespace=argparse.Namespace(requests=1))
    if ADDRESS not in os.environ:
        raise SystemExit("run this through ray_cluster.py")
    prompts = prompts_for(args.model, args.prompt)
    checked = [{"prompt": prompt, "max_tokens": 8, "temperature": 0} for prompt in prompts(CHECKED_REQUESTS)]
    answers = set()
    print("| Replicas | First token, ms | Tokens/s |\n| --- | ---: | ---: |")
    for count in args.replicas:
        cluster = ["--ray", os.environ[ADDRESS], "--replicas", count] if count else []
        with running(
            *BITLANE_SERVE, "-m", args.model.absolute(), "--device", "cpu", "-t", 1, "-c", 512, *cluster
        ) as server:
            while replicas_of(server) < count:  # it is healthy as soon as it has one
                time.sleep(1)
            rate = load(args, server, prompts, args.clients * max(count, 1), ignore_eos=True).rate
            lone = [server.complete({"prompt": prompt[:1], "max_tokens": 1}) for prompt in prompts(LONE_REQUESTS)]
            with ThreadPoolExecutor(CHECKED_REQUESTS) as pool:  # together, so that every replica gets some
                answers.add(tuple(reply.text for reply in pool.map(server.complete, checked)))
        if len(answers) > 1:
            raise SystemExit(f"the answers of {count} replicas differ, so their speed does not count")
        wait = statistics.median(reply.first_token_seconds for reply in lone)
        print(f"| {count or 'Without Ray'} | {wait * 1e3:,.0f} | {rate:,.1f} |", flush=True)


if __name__ == "__main__":
    main()
