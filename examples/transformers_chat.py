"""Chat with a GGUF model through transformers' own `generate`, with the weights still packed."""

import argparse

import torch
from transformers import AutoTokenizer

import bitlane.torch

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
parser.add_argument("--model", default=f"{SMOLLM2}:Q8_0", help="a GGUF file, or owner/repo[:QUANT]")
parser.add_argument("--tokenizer", default=SMOLLM2, help="the repository or folder of the original model")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
args = parser.parse_args()

model = bitlane.torch.from_pretrained(args.model, device=args.device)
tokenizer = AutoTokenizer.from_pretrained(args.tokenizer)

messages = [{"role": "user", "content": args.prompt}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt").to(args.device)
tokens = model.generate(**inputs, max_new_tokens=64)
print(tokenizer.decode(tokens[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))
