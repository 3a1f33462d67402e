"""Packed GGUF weights in PyTorch, transformers and diffusers. This is the only package that imports torch."""

from bitlane.torch import adapters  # noqa: F401, for its hook
from bitlane.torch.functions import concat, mul_mat
from bitlane.torch.loading import load_into
from bitlane.torch.models import PackedModel
from bitlane.torch.modules import Embedding, Linear
from bitlane.torch.pretrained import from_pretrained

__all__ = ["Embedding", "Linear", "PackedModel", "concat", "from_pretrained", "load_into", "mul_mat"]
