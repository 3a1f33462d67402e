"""The errors that Bitlane raises."""


class BitlaneError(Exception):
    """The base of every error that Bitlane raises. Its message is one line: the cause, then the remedy."""
