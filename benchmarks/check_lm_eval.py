"""lm-eval scores a small multiple-choice task through `bitlane serve`, and transformers scores the same texts.

Fails unless every log-likelihood agrees within 1%. Needs `pip install "lm-eval[api]"`, in any environment.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

import torch
from servers import BITLANE_SERVE, running
from transformers import AutoModelForCausalLM, AutoTokenizer

TOLERANCE = 0.01
# The first choice is the right one.
QUESTIONS = {
    "What is the capital of France?": ["Paris", "Berlin", "the city of Madrid"],
    "Which gas do plants take from the air?": ["carbon dioxide", "helium", "neon"],
    "How many legs has a spider?": ["eight", "two", "one hundred"],
    "What does water become when it freezes?": ["ice", "steam", "a kind of café au lait"],
    "Which planet is the largest?": ["Jupiter", "Mercury", "the Moon"],
    "What do bees make?": ["honey", "glass", "日本酒"],
    "What is 2 + 2?": ["4", "22", "5.5"],
    "In which direction does the sun rise?": ["in the east", "in the north", "from below\nthe sea"],
}


def scored_by_lm_eval(program: str, url: str, folder: Path) -> list[tuple[str, str, float]]:
    """Each context and continuation, with its log-likelihood."""
    rows = [json.dumps({"question": question, "choices": choices}) for question, choices in QUESTIONS.items()]
    (folder / "quiz.jsonl").write_text("\n".join(rows))
    task = {"task": "quiz", "output_type": "multiple_choice", "metric_list": [{"metric": "acc"}], "test_split": "test"}
    task |= {"dataset_path": "json", "dataset_kwargs": {"data_files": {"test": str(folder / "quiz.jsonl")}}}
    task |= {"doc_to_text": "Question: {{question}}\nAnswer:", "doc_to_choice": "choices", "doc_to_target": 0}
    (folder / "quiz.yaml").write_text(json.dumps(task))
    model = ["--model", "local-completions", "--batch_size", "4"]
    model += ["--model_args", f"model=local,base_url={url}/v1/completions,tokenizer_backend=remote"]
    files = ["--tasks", folder / "quiz.yaml", "--output_path", folder, "--log_samples"]
    offline = {"HF_HUB_OFFLINE": "1", "HF_DATASETS_OFFLINE": "1", "HF_DATASETS_CACHE": str(folder)}
    subprocess.run([program, *model, *files], env=os.environ | offline, check=True)
    (log,) = folder.glob("**/samples_*.jsonl")
    return [
        (texts["arg_0"], texts["arg_1"], float(score))
        for sample in map(json.loads, log.read_text().splitlines())
        for texts, (score, _) in zip(sample["arguments"].values(), sample["filtered_resps"], strict=True)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=Path, help="from `bitlane convert --type F16`")
    parser.add_argument("--original", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--lm-eval", default="lm-eval", help="its program")
    parser.add_argument("-t", "--threads", type=int, default=2)
    args = parser.parse_args()
    serving = running(*BITLANE_SERVE, "-m", args.model, "-t", args.threads, "-c", 2048)
    with serving as server, tempfile.TemporaryDirectory() as folder:
        scores = scored_by_lm_eval(args.lm_eval, server.url, Path(folder))
    tokenizer = AutoTokenizer.from_pretrained(args.original)
    model, errors = AutoModelForCausalLM.from_pretrained(args.original, dtype=torch.float32), []
    for context, continuation, score in scores:
        ids, start = torch.tensor(tokenizer.encode(context + continuation)), len(tokenizer.encode(context))
        with torch.no_grad():
            logprobs = model(ids[None]).logits[0, start - 1 : -1].log_softmax(-1)
        errors.append(abs(score / logprobs.gather(1, ids[start:, None]).sum().item() - 1))
    print(f"{len(errors)} log-likelihoods, which differ from transformers' by at most {max(errors):.3%}")
    if max(errors) > TOLERANCE:
        raise SystemExit("the scores do not agree")


if __name__ == "__main__":
    main()
