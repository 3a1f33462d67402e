"""The command line: one file a command."""

from bitlane.cli.app import main

__all__ = ["main"]
