"""Text: tokenizers, chat templates, sampling and streaming."""
