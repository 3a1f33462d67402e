"""`bitlane serve` with `--gpu-memory` and no other flag, answering one long prompt. Needs nvidia-ml-py.

Fails unless the driver's count of its memory stays under the cap, and the host's is at most 1.15 times the weights that
stay there, plus 2 GB. Nothing else may use the GPU meanwhile.
"""

import argparse
import re
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pynvml
from compare_servers import prompts_for
from servers import BITLANE_SERVE, running

from bitlane import read_gguf
from bitlane.engine import Settings
from bitlane.engine.fit import fit
from bitlane.engine.runner import wanted_budget

HOST_FACTOR, HOST_EXTRA, REPLY_TOKENS = 1.15, 2e9, 8


def host_weights(path: Path, settings: Settings) -> int:
    budget = fit(wanted_budget(read_gguf(path), settings), settings)
    kept = (need for need in budget.needs if need.source is not None and not budget.device_of(need).is_gpu)
    return sum({need.identity: need.operand.nbytes for need in kept}.values())


def gpu_bytes() -> int:
    """Of all processes, as a container hides which is which."""
    return pynvml.nvmlDeviceGetMemoryInfo(pynvml.nvmlDeviceGetHandleByIndex(0), pynvml.nvmlMemory_v2).used


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path)
    parser.add_argument("cap", help="such as 8GiB")
    parser.add_argument("-p", "--prompt", type=int, default=32768)
    args = parser.parse_args()
    pynvml.nvmlInit()
    settings, (prompt,) = Settings(gpu_memory=args.cap), prompts_for(args.model, args.prompt)(1)
    before, on_gpu = gpu_bytes(), 0
    with running(*BITLANE_SERVE, "-m", args.model, "--gpu-memory", args.cap) as server, ThreadPoolExecutor() as pool:
        reply = pool.submit(server.complete, {"prompt": prompt, "max_tokens": REPLY_TOKENS, "ignore_eos": True})
        while wait([reply], 0.05).not_done:
            on_gpu = max(on_gpu, gpu_bytes() - before)
        on_host = 1024 * int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{server.pid}/status").read_text())[1])
    usage, weights = reply.result().usage, host_weights(args.model, settings)
    on_the_host = f"{on_host / 1e9:.2f} GB | {weights / 1e9:.2f} GB"
    print(f"| {args.model.stem} | {args.cap} | {on_gpu / 2**20:,.0f} MiB | {on_the_host} |")
    if (usage["prompt_tokens"], usage["completion_tokens"]) != (args.prompt, REPLY_TOKENS):
        raise SystemExit(f"the reply had {usage}")
    if on_gpu > settings.gpu_bytes or on_host > HOST_FACTOR * weights + HOST_EXTRA:
        raise SystemExit("it took too much memory")


if __name__ == "__main__":
    main()
