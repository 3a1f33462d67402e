"""Model files: reading GGUF, finding it on the Hugging Face hub, and converting to it."""
