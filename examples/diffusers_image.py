"""Make an image with a diffusers pipeline whose transformer comes, still packed, from a GGUF file."""

import argparse

import diffusers
import torch
from accelerate import init_empty_weights

import bitlane.torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("pipeline", help="a repository or a folder, such as Qwen/Qwen-Image")
parser.add_argument("gguf", help="its transformer, with the tensor names that diffusers uses")
parser.add_argument("prompt", nargs="?", default="A lighthouse at dusk")
parser.add_argument("--size", type=int, default=1024)
parser.add_argument("--steps", type=int, default=20)
parser.add_argument("--out", default="image.png")
parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
args = parser.parse_args()

config = diffusers.AutoModel.load_config(args.pipeline, subfolder="transformer")
with init_empty_weights():
    transformer = getattr(diffusers, config["_class_name"]).from_config(config).bfloat16().eval()
bitlane.torch.load_into(transformer, args.gguf, device=args.device)

pipeline = diffusers.DiffusionPipeline.from_pretrained(args.pipeline, transformer=transformer, dtype=torch.bfloat16)
pipeline.to(args.device)
pipeline(args.prompt, height=args.size, width=args.size, num_inference_steps=args.steps).images[0].save(args.out)
