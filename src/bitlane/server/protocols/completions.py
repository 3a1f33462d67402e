"""OpenAI's /v1/completions, with the scores of the prompt that evaluation tools need."""

import codecs
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

from bitlane.engine import Model, Update
from bitlane.server.errors import ApiError, unsupported
from bitlane.server.job import Job
from bitlane.server.protocols.base import Count, Served
from bitlane.server.protocols.choices import ChoicesRequest, ChoicesWriter
from bitlane.server.settings import MAX_ECHOED_ALTERNATIVES
from bitlane.server.wire import Event, Json
from bitlane.text.sampling import Logprob


class CompletionRequest(ChoicesRequest):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {"suffix": ("",), "prompt_logprobs": ()}

    prompt: Any
    echo: bool = False
    logprobs: Count | None = None
    best_of: Count | None = None

    @property
    def prompts(self) -> list[str | list[int]]:
        match self.prompt:
            case str() | [int(), *_]:
                return [self.prompt]
            case [_, *_] if all(isinstance(prompt, str | list) for prompt in self.prompt):
                return list(self.prompt)
        raise ApiError("prompt is not text or token ids; give one of those, or a list of them", "prompt")

    def job(self) -> Job:
        if self.best_of not in (None, 1, self.n):
            raise unsupported("best_of", "ask for n choices with logprobs")
        if self.echo and (self.logprobs or 0) > MAX_ECHOED_ALTERNATIVES:
            raise ApiError(f"with echo, the limit of logprobs is {MAX_ECHOED_ALTERNATIVES}; ask for fewer", "logprobs")
        options = self.options() | {"logprobs": self.logprobs, "prompt_logprobs": self.logprobs if self.echo else None}
        return Job(prompts=self.prompts, options=options, n=self.n, ignore_eos=self.ignore_eos)

    def writer(self, served: Served) -> "CompletionWriter":
        return CompletionWriter(self, served)


class CompletionWriter(ChoicesWriter[CompletionRequest]):
    id_prefix, chunk_object, whole_object = "cmpl-", "text_completion", "text_completion"

    def __init__(self, request: CompletionRequest, served: Served) -> None:
        super().__init__(request, served)
        self._choices: dict[int, _Choice] = {}

    def update(self, index: int, update: Update) -> Iterator[Event]:
        if index not in self._choices:
            self._choices[index] = _Choice(self.model, scored=self.request.logprobs is not None)
            if self.request.echo:
                prompt = self.request.prompts[index // self.request.n]
                text = prompt if isinstance(prompt, str) else self.model.detokenize(prompt)
                first = self.replies[index].prompt_ids[0]
                yield self.chunk(index, **self._choices[index].echo(text, first, update.prompt_logprobs))
        if update.text or update.logprobs:
            yield self.chunk(index, **self._choices[index].add(update.text, update.logprobs))

    def finish(self, index: int) -> Iterator[Event]:
        yield self.chunk(index, self.replies[index].finish_reason, text="")

    def whole_choice(self, index: int) -> Json:
        return self._choices[index].whole


class _Choice:
    """Its text, and the scores of its tokens as four lists."""

    def __init__(self, model: Model, scored: bool) -> None:
        self._model, self._offset = model, 0
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self.whole: Json = {"text": "", "logprobs": self._scores(()) if scored else None}

    def echo(self, text: str, first_id: int, later: Sequence[Logprob]) -> Json:
        """The tokens may start with more than the text does: BOS, or a space."""
        records = [Logprob(first_id, math.nan, {}), *later]
        spelled = b"".join(self._model.token_bytes(record.token_id) for record in records)
        self._offset = len(text) - len(spelled.decode(errors="replace"))
        return self.add(text, records)

    def add(self, text: str, records: Sequence[Logprob]) -> Json:
        """Returns what was added."""
        self.whole["text"] += text
        if self.whole["logprobs"] is None:
            return {"text": text}
        scores = self._scores(records)
        for name, column in scores.items():
            self.whole["logprobs"][name] += column
        return {"text": text, "logprobs": scores}

    def _scores(self, records: Sequence[Logprob]) -> Json:
        return {
            "tokens": [self._name(record.token_id) for record in records],
            "token_logprobs": [None if math.isnan(record.logprob) else record.logprob for record in records],
            "top_logprobs": [self._top(record) for record in records],
            "text_offset": [self._place(record.token_id) for record in records],
        }

    def _top(self, record: Logprob) -> dict[str, float] | None:
        """The best tokens, and the one that came. Where two have one name, the better stands."""
        if math.isnan(record.logprob):  # nothing comes before the first token
            return None
        top: dict[str, float] = {}
        for token_id, logprob in (*record.top.items(), (record.token_id, record.logprob)):
            top.setdefault(self._name(token_id), logprob)
        return top

    def _name(self, token_id: int) -> str:
        spelled = self._model.token_bytes(token_id)
        try:
            return spelled.decode()
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in spelled)

    def _place(self, token_id: int) -> int:
        start = max(self._offset, 0)
        self._offset += len(self._decoder.decode(self._model.token_bytes(token_id)))
        return start
