"""Loading a model, keeping its state, and generating from it."""

from bitlane.engine.model import Model, load, open_runner
from bitlane.engine.runner import Runner
from bitlane.engine.settings import Settings

__all__ = ["Model", "Runner", "Settings", "load", "open_runner"]
