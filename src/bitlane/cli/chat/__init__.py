"""The chat of `bitlane run`. Its terminal libraries are imported only where there is a terminal."""

from bitlane.cli.chat.conversation import Conversation
from bitlane.cli.chat.session import Session

__all__ = ["Conversation", "Session"]
