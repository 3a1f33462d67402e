"""The public model: logits, generate and chat."""

import logging
import math
import os
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from numbers import Real
from typing import Any

import numpy as np

from bitlane.engine.history import History
from bitlane.engine.runner import Runner
from bitlane.engine.settings import Settings, require_count
from bitlane.engine.turns import Turns
from bitlane.errors import BitlaneError
from bitlane.files.gguf_file import read_gguf
from bitlane.files.hub import resolve_model
from bitlane.ops.top_k import MAX_CANDIDATES
from bitlane.tensor import Array
from bitlane.text.chat import ChatTemplate
from bitlane.text.sampling import Sampler
from bitlane.text.stream import TextStream
from bitlane.text.tokenizer import Tokenizer

log = logging.getLogger("bitlane")


@dataclass
class Speeds:
    """Of the latest generation. Prompt tokens that were resumed from do not count."""

    prompt_tokens: int = 0
    prompt_seconds: float = 0.0
    tokens: int = 0
    seconds: float = 0.0

    def report(self, bytes_a_token: int) -> str:
        reading, writing = self.prompt_tokens / (self.prompt_seconds or 1), self.tokens / (self.seconds or 1)
        return (
            f"prompt: {self.prompt_tokens} tokens, {reading:.1f} tokens/s; "
            f"generation: {self.tokens} tokens, {writing:.1f} tokens/s, {writing * bytes_a_token / 1e9:.1f} GB/s"
        )


class Model:
    """Make one with `load`. It remembers what it last read, and a prompt that starts the same resumes from there."""

    def __init__(self, runner: Runner) -> None:
        self._runner, self._history, self._turns, self._speeds = runner, History(runner), Turns(), Speeds()

    def logits(self, token_ids: Iterable[int]) -> Array:
        """float32 (tokens, vocabulary), from a fresh state."""
        tokens, caller = self._checked(token_ids), object()
        try:
            with self._turns.step(caller):
                return self._history.logits(tokens)
        finally:
            self._turns.finish(caller)

    def generate(
        self,
        text_or_token_ids: str | Iterable[int],
        *,
        max_tokens: int | None = 128,
        temperature: float = 0.8,
        top_k: int = 40,
        top_p: float = 0.95,
        min_p: float = 0.05,
        presence_penalty: float = 0.0,
        stop: str | Iterable[str] = (),
        seed: int | None = None,
    ) -> Iterator[str]:
        """Yield the text that follows the prompt, up to an end token, a stop string, `max_tokens` or a full context."""
        require_count("max_tokens", max_tokens, 0)
        if not isinstance(presence_penalty, Real) or not math.isfinite(presence_penalty):
            raise BitlaneError(f"presence_penalty is {presence_penalty!r}; give a finite number")
        sampler, tokenizer = Sampler(temperature, top_k, top_p, min_p, seed), self._tokenizer
        prompt = text_or_token_ids
        prompt = tokenizer.encode(prompt, limit=self._runner.context) if isinstance(prompt, str) else prompt
        tokens = self._checked(prompt) or [self._opening_token()]
        return self._generation(tokens, max_tokens, sampler, presence_penalty, TextStream(tokenizer, stop))

    def chat(
        self, messages: Sequence[Mapping[str, Any]], *, thinking: bool | None = None, **options: Any
    ) -> Iterator[str]:
        """Yield the assistant's next turn. The options are those of `generate`."""
        return self.generate(self._template.encode(messages, thinking=thinking, limit=self._runner.context), **options)

    def _generation(
        self, tokens: list[int], max_tokens: int | None, sampler: Sampler, penalty: float, stream: TextStream
    ) -> Iterator[str]:
        runner, caller, prompt_length = self._runner, object(), len(tokens)
        self._speeds = speeds = Speeds()
        going, started = max_tokens != 0, 0.0
        try:
            while going:
                with self._turns.step(caller) as continued:
                    if not continued:
                        self._resume(tokens, tokens[prompt_length:], penalty)
                        started = started or time.perf_counter()
                    token = self._choose(sampler)
                    speeds.tokens, speeds.seconds = len(tokens) - prompt_length, time.perf_counter() - started
                    if token in self._tokenizer.end_ids:
                        break
                    tokens.append(token)
                    text = stream.push(token)
                    going = not stream.stopped and len(tokens) - prompt_length != max_tokens and self._has_room(tokens)
                    if going:  # a GPU works on the next token while the caller has this one
                        if penalty:
                            runner.penalize(token, penalty)
                        self._history.append(token)
                if text:
                    yield text
        finally:
            self._turns.finish(caller)
        if text := stream.flush():
            yield text

    def _resume(self, tokens: list[int], generated: list[int], penalty: float) -> None:
        """At the first step, and after another call has had the model."""
        self._runner.clear_penalties()
        for token in set(generated if penalty else ()):
            self._runner.penalize(token, penalty)
        started, read_before = time.perf_counter(), self._history.tokens_read
        self._history.advance_to(tokens)
        self._runner.wait()
        self._speeds.prompt_tokens += self._history.tokens_read - read_before
        self._speeds.prompt_seconds += time.perf_counter() - started

    def _choose(self, sampler: Sampler) -> int:
        try:
            if (sampler.candidates_needed or math.inf) <= MAX_CANDIDATES:
                return sampler.choose(*self._runner.best())
            return sampler.choose_from_all(self._runner.scores())
        except BitlaneError:  # the logits are not finite
            self._history.purge()
            raise

    def _has_room(self, tokens: list[int]) -> bool:
        if len(tokens) > self._runner.context:
            log.warning(f"stopped, as the context of {self._runner.context:,} tokens is full; raise -c (context=)")
        return len(tokens) <= self._runner.context

    def _checked(self, token_ids: Any) -> list[int]:
        try:
            ids = np.array(token_ids.tolist() if hasattr(token_ids, "tolist") else list(token_ids))
        except (TypeError, ValueError):
            ids = np.array(None)
        if ids.ndim != 1 or (ids.size and ids.dtype.kind not in "iu") or isinstance(token_ids, bytes):
            raise BitlaneError(f"expected token ids, not {token_ids!r:.40}; give a flat list of whole numbers")
        vocabulary, context = self._runner.decoder.vocabulary, self._runner.context
        if (unknown := ids[(ids < 0) | (ids >= vocabulary)]).size:
            raise BitlaneError(f"token id {unknown[0]} is out of range; give ids from 0 to {vocabulary - 1}")
        if len(ids) > context:
            raise BitlaneError(
                f"the prompt has {len(ids):,} tokens, the context {context:,}; cut it, or raise -c (context=)"
            )
        return list(ids.tolist())

    def _opening_token(self) -> int:
        """What an empty prompt starts from. Models without a BOS learnt that a text follows an EOS."""
        for token in (self._tokenizer.bos_id, self._tokenizer.eos_id):
            if token is not None:
                return token
        raise BitlaneError("the prompt is empty and the model has no token to start from; give some text")

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_metadata(self._runner.file.metadata)

    @cached_property
    def _template(self) -> ChatTemplate:
        return ChatTemplate.from_metadata(self._runner.file.metadata, self._tokenizer)

    def __repr__(self) -> str:
        return f"<Model {self._runner.file.path.name} on {self._runner.budget}, context {self._runner.context:,}>"


def load(
    path_or_hub_id: str | os.PathLike[str],
    *,
    device: str = "auto",
    strict: bool = False,
    threads: int | None = None,
    context: int | None = None,
    gpu_layers: int | None = None,
    n_cpu_moe: int = 0,
) -> Model:
    """Load a GGUF file, or `owner/repo[:QUANT]` from the Hugging Face hub.

    `strict` refuses to run any op off its device. `gpu_layers` keeps that many layers on the GPU, by default as many
    as fit, and `n_cpu_moe` keeps the experts of that many on the CPU. The default `context` suits the memory.
    """
    settings = Settings(
        device=device, strict=strict, threads=threads, context=context, gpu_layers=gpu_layers, n_cpu_moe=n_cpu_moe
    )
    return Model(open_runner(path_or_hub_id, settings))


def open_runner(path_or_hub_id: str | os.PathLike[str] | None, settings: Settings) -> Runner:
    """With no path, the default model."""
    return Runner(read_gguf(resolve_model(path_or_hub_id)), settings)
