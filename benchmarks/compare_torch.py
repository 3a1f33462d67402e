"""Packed weights beside float16 ones in PyTorch, on a GPU: a linear layer in a CUDA graph, and eager `generate`.

Usage: compare_torch.py linear [--types IQ3_S Q4_K] [--tokens 1 4096]
       compare_torch.py generate MODEL.gguf
"""

import argparse
import copy
import statistics
from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import nn

import bitlane
import bitlane.torch
from bitlane.backends import open_device
from bitlane.harness.case import random_weights
from bitlane.harness.cases.weights import BOUND
from bitlane.harness.timing import Ratio, Rotation, Timed, abba

ROWS, K = 4096, 14336
PROMPT_TOKENS, NEW_TOKENS = 32, 16
LOGITS_BOUND = 6e-3


def dense_twin(module: nn.Module) -> nn.Module:
    """A copy with the same values in float16 layers."""
    if isinstance(module, bitlane.torch.Embedding):
        return nn.Embedding.from_pretrained(module.weight.clone())
    if isinstance(module, bitlane.torch.Linear):
        layer = nn.Linear(module.in_features, module.out_features, device="meta")
        layer.weight, layer.bias = nn.Parameter(module.weight.clone()), module.bias
        return layer
    twin = copy.copy(module)
    twin._modules = {name: dense_twin(child) for name, child in module.named_children()}
    return twin


def is_close(actual: torch.Tensor, expected: torch.Tensor, bound: float) -> bool:
    return bool((actual.float() - expected.float()).square().sum() < bound * expected.float().square().sum())


def waited(run: Callable[[], object], calls: int) -> Timed:
    return Timed(lambda: (run(), torch.cuda.synchronize()), calls)


def captured(layer: nn.Module, nbytes: int, x: torch.Tensor) -> Timed:
    """Copies of the layer take turns, so that no weights are found in the cache."""
    rotation = Rotation.cold(nbytes, open_device("cuda"))
    layers = [copy.deepcopy(layer) for _ in range(rotation.copies)] * (rotation.passes if len(x) == 1 else 1)
    layer(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for each in layers:
            each(x)
    return waited(lambda alive=layers: graph.replay(), len(layers))


def compare(case: str, packed: Timed, dense: Timed, rounds: int) -> None:
    ours, theirs = abba([packed, dense], open_device("cuda"), rounds)
    times, ratio = (f"{1e6 * statistics.median(seconds):,.1f}" for seconds in (ours, theirs)), Ratio.of(theirs, ours)
    print(f"| {case} | {' | '.join(times)} | {ratio.median:.2f}x ({ratio.low:.2f} to {ratio.high:.2f}) |", flush=True)


def compare_linear(types: Sequence[str], batches: Sequence[int], rounds: int) -> None:
    for type in types:
        weights = bitlane.QTensor.from_blocks(random_weights(type, (ROWS, K))[0], type, device="cuda")
        packed = bitlane.torch.Linear(weights).half()
        dense = dense_twin(packed)
        for tokens in batches:
            x = torch.randn(tokens, K, device="cuda", dtype=torch.float16)
            if not is_close(packed(x), dense(x), BOUND):
                raise SystemExit(f"{type} gives a wrong product for {tokens} tokens")
            rivals = captured(packed, weights.nbytes, x), captured(dense, dense.weight.nbytes, x)
            compare(f"{type}, {tokens:,} token{'s' * (tokens > 1)}", *rivals, rounds)


def compare_generate(path: str, rounds: int) -> None:
    packed = bitlane.torch.from_pretrained(path, device="cuda", dtype=torch.float16)
    torch.manual_seed(0)
    prompt = torch.randint(packed.config.vocab_size, (1, PROMPT_TOKENS), device="cuda")
    dense, outputs = dense_twin(packed), []

    def generate(model: nn.Module) -> None:
        options = {"output_logits": True, "return_dict_in_generate": True}
        outputs.append(model.generate(prompt, min_new_tokens=NEW_TOKENS, max_new_tokens=NEW_TOKENS, **options))
        outputs[-1].past_key_values = None

    compare("generate, a token", *(waited(partial(generate, model), NEW_TOKENS) for model in (packed, dense)), rounds)
    for output in outputs:  # each against its own tokens, as a near tie may send the two models different ways
        expected = dense(output.sequences[:, :-1], logits_to_keep=NEW_TOKENS).logits
        if not is_close(torch.stack(output.logits, 1), expected, LOGITS_BOUND):
            raise SystemExit("generate gave wrong logits, so its speed does not count")


def main() -> None:
    parser = argparse.ArgumentParser(description="Compare packed weights with float16 ones in PyTorch, on a GPU.")
    parser.add_argument("--rounds", type=int, default=5)
    commands = parser.add_subparsers(dest="command", required=True)
    linear = commands.add_parser("linear")
    linear.add_argument("--types", nargs="+", default=["IQ3_S", "Q4_K"])
    linear.add_argument("--tokens", nargs="+", type=int, default=[1, 4096])
    commands.add_parser("generate").add_argument("model")
    args = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}\n")
    print("| Case | Packed us | float16 us | Speed-up |\n| --- | ---: | ---: | ---: |")
    with torch.no_grad():
        if args.command == "linear":
            compare_linear(args.types, args.tokens, args.rounds)
        else:
            compare_generate(args.model, args.rounds)


if __name__ == "__main__":
    main()
