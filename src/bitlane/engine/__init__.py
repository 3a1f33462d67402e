"""Loading a model, and generating from it for many callers at once."""

from bitlane.engine.model import Model, load, open_runner, ready_model
from bitlane.engine.reply import Reply, Update, Usage
from bitlane.engine.runner import Runner
from bitlane.engine.settings import Settings

__all__ = ["Model", "Reply", "Runner", "Settings", "Update", "Usage", "load", "open_runner", "ready_model"]
