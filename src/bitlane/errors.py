"""The errors that Bitlane raises."""


class BitlaneError(Exception):
    """The base of every error that Bitlane raises. Its message is one line: the cause, then the remedy."""


class OutOfMemory(BitlaneError):
    def __init__(self, device: str, needed: int, free: int, remedy: str = "free some memory there") -> None:
        super().__init__(device, needed, free, remedy)

    def __str__(self) -> str:
        device, needed, free, remedy = self.args
        return f"out of memory on {device}: {needed:,} bytes are needed and {free:,} are free; {remedy}"


class PromptTooLong(BitlaneError):
    def __init__(self, tokens: int, context: int, is_exact: bool = True) -> None:
        super().__init__(tokens, context, is_exact)
        self.tokens, self.context, self.is_exact = tokens, context, is_exact

    def __str__(self) -> str:
        count = f"{'' if self.is_exact else 'at least '}{self.tokens:,}"
        return f"the prompt has {count} tokens, the context {self.context:,}; cut it, or raise -c (context=)"
