"""The one request that every protocol becomes, and its replies."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from bitlane.engine import Model, Reply
from bitlane.errors import PromptTooLong
from bitlane.server.settings import MAX_TOKENIZED, ServerSettings
from bitlane.server.wire import Json

_SEED_STEP = 0x9E3779B97F4A7C15  # the choices of one seed then share none with those of a near one
_LAST_RESORT = -1e9  # as a bias. It is finite, since a grammar that is complete allows only an end.
_RENDERING = ("thinking", "tools", "tool_choice", "variables")


@dataclass(frozen=True, kw_only=True)
class Job:
    """Either `messages` or `prompts`. The `options` are those of `Model.chat` or `generate`, with None for unset."""

    options: Json
    messages: list[Json] | None = None
    prompts: Sequence[str | list[int]] = ()
    n: int = 1
    ignore_eos: bool = False

    @property
    def choices(self) -> int:
        return self.n * (len(self.prompts) or 1)

    def start(self, model: Model, settings: ServerSettings) -> Iterator[Reply]:
        """The `n` replies to each prompt in turn."""
        options, context = self._options(settings), model.info.context
        # An id or a message takes a token, so these are refused unread.
        for items in (self.messages, *self.prompts):
            if isinstance(items, list) and len(items) > context:
                raise PromptTooLong(len(items), context)
        if self.ignore_eos:
            options["logit_bias"] = options.get("logit_bias", {}) | dict.fromkeys(model.info.end_ids, _LAST_RESORT)
        first_seed = options.pop("seed", None)
        seeds = [None if first_seed in (None, -1) else (first_seed + _SEED_STEP * i) % 2**64 for i in range(self.n)]
        if self.messages is not None:
            yield from (model.chat(self.messages, seed=seed, **options) for seed in seeds)
        for prompt in self.prompts:
            yield from (model.generate(prompt, seed=seed, **options) for seed in seeds)

    def count_tokens(self, model: Model, settings: ServerSettings) -> int:
        options = {name: value for name, value in self._options(settings).items() if name in _RENDERING}
        return len(model.tokenize_chat(self.messages or [], limit=MAX_TOKENIZED, **options))

    def _options(self, settings: ServerSettings) -> dict[str, Any]:
        options = {"max_tokens": None, **settings.defaults, **({} if self.messages is None else settings.chat_defaults)}
        given = {name: value for name, value in self.options.items() if value is not None}
        if "variables" in given:
            given["variables"] = options.get("variables", {}) | given["variables"]
        return options | given
