"""Loading a model, and generating from it for many callers at once."""

from bitlane.engine.model import Model, load, open_runner
from bitlane.engine.reply import Reply
from bitlane.engine.runner import Runner
from bitlane.engine.settings import Settings

__all__ = ["Model", "Reply", "Runner", "Settings", "load", "open_runner"]
