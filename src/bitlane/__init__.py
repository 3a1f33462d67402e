"""Bitlane runs GGUF weights, still packed, at the speed of memory."""
