"""Generated tokens to text that is safe to show at once."""

from codecs import utf_8_decode
from collections.abc import Iterable

from bitlane.errors import BitlaneError
from bitlane.text.tokenizer import Tokenizer, require_text

# A token that prints nothing, but is part of a stop string, stands in the text as one of these. No real text has them.
_STAND_INS = range(0xD800, 0xE000)
_WITHOUT_STAND_INS = dict.fromkeys(_STAND_INS)


class TextStream:
    """Holds back the bytes of an unfinished character, and text that may yet become a stop string."""

    def __init__(self, tokenizer: Tokenizer, stop: Iterable[str] | None = None) -> None:
        stop = () if stop is None else stop
        stops = list(stop) if isinstance(stop, Iterable) and not isinstance(stop, str) else [stop]
        if not all(isinstance(text, str) and text for text in stops):
            raise BitlaneError(f"stop is {stop!r:.80}; give strings that are not empty")
        self._tokenizer = tokenizer
        self._stand_ins: dict[int, str] = {}
        # A model may write a control token, or spell it out, so such a stop string has two forms.
        self._stops = {form: text for text in stops for form in (require_text(text), self._with_stand_ins(text))}
        self._first_characters = {form[0] for form in self._stops}
        self._held, self._unfinished = "", b""
        self.stopped = False
        self.stopped_by: str | None = None

    def push(self, id: int) -> str:
        """The text that this token settles, often empty. A stop string ends it, and sets `stopped`."""
        if self.stopped:
            return ""
        data = self._unfinished + self._tokenizer.token_bytes(id)
        text, used = utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        if not self._stops:
            return text
        text = self._held + text + self._stand_ins.get(id, "")
        if not self._first_characters.isdisjoint(text):
            text = self._settle(text)
        return text.translate(_WITHOUT_STAND_INS) if self._stand_ins else text

    def flush(self) -> str:
        """What was held back, once no more tokens will come. Half a character becomes U+FFFD."""
        text = self._held.translate(_WITHOUT_STAND_INS) + self._unfinished.decode(errors="replace")
        self._held, self._unfinished = "", b""
        return "" if self.stopped else text

    def _settle(self, text: str) -> str:
        if found := [(start, form) for form in self._stops if (start := text.find(form)) >= 0]:
            end, form = min(found)
            self.stopped, self.stopped_by = True, self._stops[form]
            return text[:end]
        starts = (start for start, character in enumerate(text) if character in self._first_characters)
        end = next((start for start in starts if any(form.startswith(text[start:]) for form in self._stops)), len(text))
        self._held = text[end:]
        return text[:end]

    def _with_stand_ins(self, stop: str) -> str:
        def printed(id: int) -> str:
            if self._tokenizer.token_bytes(id):
                return self._tokenizer.spelling(id)
            return self._stand_ins.setdefault(id, chr(_STAND_INS[len(self._stand_ins) % len(_STAND_INS)]))

        return "".join(part if isinstance(part, str) else printed(part) for part in self._tokenizer.split_special(stop))
