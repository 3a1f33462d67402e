"""What an adapter on every projection costs a model, in the order plain, adapted, adapted, plain.

The logits that a timed run ends with are checked against those of its tokens as a prompt.

lora_cost.py model.gguf --device cuda --rank 16
"""

import argparse
import statistics
import tempfile
from pathlib import Path

import gguf
import numpy as np
from compare_models import BOUND

from bitlane import read_gguf
from bitlane.engine import Model, Settings, open_runner
from bitlane.harness.bench import Test, bench
from bitlane.harness.check import nmse
from bitlane.models.layouts import plain_layout


def write_adapter(model: Path, rank: int, out: Path) -> None:
    """With small random factors, for each matrix of a layer but the convolutions and experts."""
    file = plain_layout(read_gguf(model))
    values = (np.random.default_rng(0).standard_normal(1 << 20, np.float32) / 100).astype(np.float16)
    writer = gguf.GGUFWriter(out, file.metadata["general.architecture"])
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    for name, tensor in file.stored.items():
        if name.startswith("blk.") and name.endswith(".weight") and len(tensor.shape) == 2 and "conv1d" not in name:
            writer.add_tensor(f"{name}.lora_a", np.resize(values, (rank, tensor.shape[1])))
            writer.add_tensor(f"{name}.lora_b", np.resize(values, (tensor.shape[0], rank)))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("-p", "--prompt", type=int, default=512, help="0 is none")
    parser.add_argument("-n", "--generate", type=int, default=128)
    args = parser.parse_args()
    tests = [Test(0, args.generate), *[Test(args.prompt, 0)] * bool(args.prompt)]
    with tempfile.TemporaryDirectory() as folder:
        write_adapter(args.model, args.rank, adapter := Path(folder, "adapter.gguf"))
        options = {"device": args.device, "context": max(test.context for test in tests), "parallel": 1, "strict": True}
        plain, adapted = (Model(open_runner(args.model, Settings(**options, lora=lora))) for lora in (None, adapter))
    for test in tests:
        results = [bench(model, test, 1) for model in (plain, adapted, adapted, plain)]
        last = results[2]
        error, effect = (nmse(last.logits, model.logits(last.tokens)[-1]) for model in (adapted, plain))
        if error > min(BOUND, effect / 2):
            raise SystemExit(f"{test} has an NMSE of {error:.1e}, and {effect:.1e} without the adapter, so it is wrong")
        rates = [result.avg_ts for result in results]
        without, with_it = statistics.mean(rates[::3]), statistics.mean(rates[1:3])
        print(
            f"{test}: {without:,.1f} tokens/s, adapted {with_it:,.1f}, which costs {1 - with_it / without:.1%}",
            flush=True,
        )


if __name__ == "__main__":
    main()
