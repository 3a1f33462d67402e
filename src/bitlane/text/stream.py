"""Generated tokens to text that is safe to show at once."""

import codecs
from collections.abc import Iterable

from bitlane.errors import BitlaneError
from bitlane.text.tokenizer import Tokenizer


class TextStream:
    """Holds back the bytes of an unfinished character, and text that may yet become a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Iterable[str] = ()) -> None:
        self._stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
        if not all(isinstance(text, str) and text for text in self._stops):
            raise BitlaneError(f"stop is {stop!r}; give strings that are not empty")
        self._tokenizer = tokenizer
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = False

    def push(self, id: int) -> str:
        """The text that this token settles, often empty. A stop string ends it, and sets `stopped`."""
        if self.stopped:
            return ""
        text = self._held + self._decoder.decode(self._tokenizer.token_bytes(id))
        if found := [start for stop in self._stops if (start := text.find(stop)) >= 0]:
            self.stopped = True
            return text[: min(found)]
        settled = self._settled_length(text)
        self._held = text[settled:]
        return text[:settled]

    def flush(self) -> str:
        """What was held back, once no more tokens will come. Half a character becomes U+FFFD."""
        text, self._held = self._held + self._decoder.decode(b"", final=True), ""
        return "" if self.stopped else text

    def _settled_length(self, text: str) -> int:
        for start in range(len(text) if self._stops else 0):
            if any(stop.startswith(text[start:]) for stop in self._stops):
                return start
        return len(text)
