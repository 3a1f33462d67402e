"""The public model: logits, generate and chat."""

import math
import os
import weakref
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self, TypedDict, Unpack

import numpy as np

from bitlane.engine.reply import Reply
from bitlane.engine.request import Request
from bitlane.engine.runner import Runner
from bitlane.engine.sequence import ATTENDED_LEAD
from bitlane.engine.settings import Lora, Settings, require_count
from bitlane.engine.token_ids import checked_ids
from bitlane.engine.worker import Worker
from bitlane.errors import BitlaneError, OutOfMemory, PromptTooLong
from bitlane.files.gguf_file import read_gguf
from bitlane.files.hub import resolve_model
from bitlane.progress import track
from bitlane.tensor import F32, Array
from bitlane.text.chat import TEMPLATE_KEY, ChatTemplate
from bitlane.text.defaults import sampling_defaults
from bitlane.text.dialogue import Dialogue, dialogue_for
from bitlane.text.sampling import Sampler, Sampling, require_alternatives
from bitlane.text.sandbox import Sandbox
from bitlane.text.schemas import checked_schema
from bitlane.text.stream import TextStream
from bitlane.text.tokenizer import Tokenizer
from bitlane.text.tools import Toolbox
from bitlane.text.turn import Guides, Turn

Prompt = str | Iterable[int]
Messages = Sequence[Mapping[str, Any]]
GENERATED_TOKENS = 128  # by default, as plain text may never end


class Options(TypedDict, total=False):
    """Those that are left out are the file's, or else those of `Sampling`."""

    max_tokens: int | None
    stop: str | Iterable[str]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    presence_penalty: float
    frequency_penalty: float
    repeat_penalty: float
    logit_bias: Mapping[int, float] | None
    seed: int | None
    logprobs: int | None
    prompt_logprobs: int | None
    schema: Any  # a JSON schema, or anything with `model_json_schema()`


class TurnOptions(TypedDict, total=False):
    """Those that only a conversation has."""

    thinking: bool | None
    thinking_budget: int | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool
    variables: Mapping[str, Any] | None  # more of the template's


class ChatOptions(Options, TurnOptions, total=False):
    pass


@dataclass(frozen=True)
class Info:
    name: str  # of the file
    context: int
    bos_token: str | None
    eos_token: str | None
    end_ids: frozenset[int]
    chat_template: str | None


class Model:
    """Make one with `load`. Any thread may call it. Calls share its steps, and resume from what earlier ones read."""

    def __init__(self, runner: Runner) -> None:
        self._open_runner: Runner | None = runner
        self._name = f"{runner.file.path.name} on {runner.budget}, context {runner.context:,}"
        self._defaults = sampling_defaults(runner.file.metadata)
        self._guides = Guides(runner.decoder.vocabulary)
        self._start_worker()

    def generate(self, text_or_token_ids: Prompt, **options: Unpack[Options]) -> Reply:
        """The text that follows the prompt, up to an end token, a stop string, `max_tokens` or a full context."""
        return self._start([self._plain_turn(text_or_token_ids)], {"max_tokens": GENERATED_TOKENS, **options})[0]

    def chat(self, messages: Messages, **options: Unpack[ChatOptions]) -> Reply:
        """The assistant's next turn."""
        return self._start_chats([messages], options)[0]

    def generate_many(self, prompts: Iterable[Prompt], **options: Unpack[Options]) -> list[Reply]:
        """A finished reply for each prompt, in order."""
        turns = map(self._plain_turn, _each("prompts", prompts))
        return self._finish(self._start(turns, {"max_tokens": GENERATED_TOKENS, **options}, is_streamed=False))

    def chat_many(self, conversations: Iterable[Messages], **options: Unpack[ChatOptions]) -> list[Reply]:
        """A finished reply for each conversation, in order."""
        return self._finish(self._start_chats(_each("conversations", conversations), options, is_streamed=False))

    def logits(self, token_ids: Iterable[int]) -> Array:
        """float32 (tokens, vocabulary), from a fresh state."""
        runner, worker = self._runner, self._worker
        tokens = self._within_context(checked_ids(token_ids, runner.decoder.vocabulary, runner.context))
        shape, host = (len(tokens), runner.decoder.vocabulary), runner.budget.host
        if (needed := math.prod(shape) * F32.itemsize) > (free := host.free_memory()):
            raise OutOfMemory(host.name, needed, free, "ask for the logits of fewer tokens")
        logits = np.empty(shape, F32)

        def keep(position: int, some: Array) -> None:
            logits[position : position + len(some)] = some

        if tokens:
            worker.submit(request := Request(tokens=tokens, limit=len(tokens), resumes=False, on_logits=keep))
            worker.finish(request)
            if request.outcome == "cancelled":
                raise _closed()
        return logits

    def tokenize(
        self, text: str, *, add_bos: bool | None = None, special: bool = True, limit: int | None = None
    ) -> list[int]:
        """The ids that `generate(text)` would read. Without `special`, the text of a control token stays text."""
        ids = self._tokenizer.encode(text, add_bos=add_bos, special=special, limit=limit)
        return ids if ids or add_bos is False else [self._opening_token()]

    def tokenize_chat(
        self, messages: Messages, *, limit: int | None = None, **options: Unpack[TurnOptions]
    ) -> list[int]:
        """The ids that `chat(messages)` would read."""
        _require_known(options, TurnOptions)
        return self._chat_turn(messages, limit, **options).prompt

    def detokenize(self, token_ids: Iterable[int]) -> str:
        return self._tokenizer.decode(checked_ids(token_ids, self._runner.decoder.vocabulary))

    def token_bytes(self, token_id: int) -> bytes:
        """What a token stands for, which may be part of a character. A control token is spelled out."""
        tokenizer = self._tokenizer
        is_listed = 0 <= token_id < len(tokenizer)
        return tokenizer.token_bytes(token_id) or tokenizer.spelling(token_id if is_listed else None).encode()

    @property
    def info(self) -> Info:
        runner, tokenizer = self._runner, self._tokenizer
        bos, eos = (tokenizer.spelling(id) or None for id in (tokenizer.bos_id, tokenizer.eos_id))
        template = runner.file.metadata.get(TEMPLATE_KEY)
        return Info(runner.file.path.name, runner.context, bos, eos, tokenizer.end_ids, template)

    @property
    def failure(self) -> str | None:
        """Why the device failed in its latest step, if it did."""
        return self._worker.failure

    def close(self) -> None:
        """Cancels the replies that are under way, and frees the memory."""
        self._open_runner = None
        self._stop_worker()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self._name}>"

    # ---- Requests

    def _plain_turn(self, prompt: Prompt) -> Turn:
        runner = self._runner
        if isinstance(prompt, str):
            prompt = self._tokenizer.encode(prompt, limit=runner.context)
        tokens = checked_ids(prompt, runner.decoder.vocabulary, runner.context)
        return Turn(tokens or [self._opening_token()], self._tokenizer)

    def _chat_turn(
        self,
        messages: Messages,
        limit: int | None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        tool_choice: object = "auto",
        parallel_tool_calls: bool = True,
        thinking_budget: int | None = None,
        **rendering: Any,
    ) -> Turn:
        require_count("thinking_budget", thinking_budget, 0)
        toolbox = Toolbox.checked(tools, tool_choice, parallel_tool_calls)
        turn = self._dialogue.turn(messages, toolbox, limit=limit, **rendering)
        prompt = checked_ids(turn.prompt, self._runner.decoder.vocabulary) or [self._opening_token()]
        return replace(turn, prompt=prompt, thinking_budget=thinking_budget)

    def _within_context(self, tokens: list[int]) -> list[int]:
        if len(tokens) > self._runner.context:
            raise PromptTooLong(len(tokens), self._runner.context)
        return tokens

    def _opening_token(self) -> int:
        """What an empty prompt starts from. Models without a BOS learnt that a text follows an EOS."""
        for token in (self._tokenizer.bos_id, self._tokenizer.eos_id):
            if token is not None:
                return token
        raise BitlaneError("the prompt is empty and the model has no token to start from; give some text")

    def _start_chats(
        self, conversations: Iterable[Messages], options: ChatOptions, *, is_streamed: bool = True
    ) -> list[Reply]:
        _require_known(options, ChatOptions)
        given = dict[str, Any](options)
        own = {name: given.pop(name) for name in TurnOptions.__annotations__ if name in given}
        turns = (self._chat_turn(messages, self._runner.context, **own) for messages in conversations)
        return self._start(turns, given, is_streamed=is_streamed)

    def _start(self, turns: Iterable[Turn], options: Mapping[str, Any], *, is_streamed: bool = True) -> list[Reply]:
        """Nothing starts unless all of it is good."""
        runner, worker, given = self._runner, self._worker, dict(options)
        _require_known(given, Options)
        schema = None if (schema := given.pop("schema", None)) is None else checked_schema(schema)
        max_tokens, stop, alternatives = (
            given.pop("max_tokens", None),
            given.pop("stop", ()),
            given.pop("prompt_logprobs", None),
        )
        stop = list(stop) if isinstance(stop, Iterator) else stop
        require_count("max_tokens", max_tokens, 0)
        require_alternatives("prompt_logprobs", alternatives)
        sampling = Sampling(**self._defaults | given)
        if (highest := max(sampling.logit_bias or [0])) >= runner.decoder.vocabulary:
            raise BitlaneError(f"logit_bias has the token id {highest}; give ids up to {runner.decoder.vocabulary - 1}")
        requests = []
        for turn in turns:
            tokens = self._within_context(turn.prompt)
            request = Request(
                tokens=tokens,
                limit=int(min(len(tokens) + (math.inf if max_tokens is None else int(max_tokens)), runner.context + 1)),
                repeatable=runner.settings.repeatable and sampling.is_determined,
                taken=len(tokens) - ATTENDED_LEAD if is_streamed else math.inf,
                sampler=Sampler(sampling, self._guides.guide(turn, schema)),
                stream=TextStream(turn.tokenizer, stop),
                end_ids=self._tokenizer.end_ids,
            )
            if alternatives is not None:
                request.score_prompt(alternatives)
            requests.append((request, turn.parser()))
        replies = [Reply(request, parser, worker, self) for request, parser in requests]
        worker.submit(*(request for request, _ in requests))
        return replies

    @staticmethod
    def _finish(replies: list[Reply]) -> list[Reply]:
        try:
            for reply in track(replies, "Generating"):
                reply.wait()
        finally:
            for reply in replies:
                reply.close()
        return replies

    # ---- What it holds

    @property
    def _runner(self) -> Runner:
        if not self._open_runner:
            raise _closed()
        return self._open_runner

    @property
    def _worker(self) -> Worker:
        """A forked child has the memory but not the thread, and may have caught the engine in the middle of a step."""
        if self._latest_worker.process != os.getpid():
            if not self._runner.device.shares_host_memory:
                raise BitlaneError(f"{self._runner.device} cannot be used after a fork; start processes with 'spawn'")
            self._start_worker()
        return self._latest_worker

    def _start_worker(self) -> None:
        self._latest_worker = Worker(self._runner)
        self._stop_worker = weakref.finalize(self, self._latest_worker.stop)

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        return Tokenizer.from_metadata(self._runner.file.metadata)

    @cached_property
    def _dialogue(self) -> Dialogue:
        metadata = self._runner.file.metadata
        sandbox = Sandbox() if TEMPLATE_KEY in metadata else None  # its process starts while the tokenizer is built
        return dialogue_for(ChatTemplate.from_metadata(metadata, self._tokenizer, sandbox), self._tokenizer)


def _require_known(options: Mapping[str, Any], kind: type) -> None:
    if unknown := options.keys() - kind.__annotations__.keys():
        raise BitlaneError(f"there is no option {min(unknown)!r}; use {', '.join(kind.__annotations__)}")


def _each(name: str, items: Any) -> Iterable[Any]:
    if isinstance(items, str | bytes | Mapping) or not isinstance(items, Iterable):
        raise BitlaneError(f"{name} is {items!r:.40}; give a list of {name}")
    return items


def _closed() -> BitlaneError:
    return BitlaneError("the model is closed; load it again")


def load(
    path_or_hub_id: str | os.PathLike[str],
    *,
    device: str = "auto",
    strict: bool = False,
    threads: int | None = None,
    context: int | None = None,
    gpu_layers: int | None = None,
    n_cpu_moe: int = 0,
    gpu_memory: int | str | None = None,
    tensor_split: Sequence[float] | None = None,
    op_offload: bool = Settings.op_offload,
    parallel: int | None = None,
    repeatable: bool = True,
    cache_type: str | Sequence[str] = "f16",
    draft: str | os.PathLike[str] | None = "auto",
    draft_max: int | None = None,
    draft_confidence: float = 0.0,
    lora: Lora = None,
) -> Model:
    """Load a GGUF file, or `owner/repo[:QUANT]` from the Hugging Face hub.

    `strict` refuses to run any op off its device. `gpu_layers` keeps that many layers on the GPU, by default as many
    as fit, and `n_cpu_moe` keeps the experts of that many on the CPU. `context` bounds one sequence, and `parallel` the
    sequences in a step; by default they suit the memory. Without `repeatable`, a request with a seed may resume from
    anything that was read before, as others do. `lora` is a GGUF adapter, or a dict from such files to their scales.

    `gpu_memory` caps what is taken of each GPU, in bytes or as in "12GiB". `device="cuda:0,cuda:1"` splits the layers,
    by the free memory or in the shares of `tensor_split`. `cache_type="q8_0"` nearly halves the cache. The CPU's
    weights are streamed to the GPU for prompts, unless `op_offload` is false.

    `draft` is a drafter's file or hub id, "ngram" or None; by default it is the file's own MTP block, if any. A draft's
    length adapts, unless `draft_max` fixes it. DSpark ends one where its confidence is under `draft_confidence`.
    """
    settings = Settings(
        device=device,
        strict=strict,
        threads=threads,
        context=context,
        gpu_layers=gpu_layers,
        n_cpu_moe=n_cpu_moe,
        gpu_memory=gpu_memory,
        tensor_split=tensor_split,
        op_offload=op_offload,
        parallel=parallel,
        repeatable=repeatable,
        cache_type=cache_type,
        draft=draft,
        draft_max=draft_max,
        draft_confidence=draft_confidence,
        lora=lora,
    )
    return ready_model(open_runner(path_or_hub_id, settings))


def ready_model(runner: Runner) -> Model:
    """With all done that would otherwise hold up a first request."""
    runner.build(every_size=True)
    model = Model(runner)
    with suppress(BitlaneError):  # `logits` needs no tokenizer, and the others will say what is wrong with it
        model.tokenize("Hello")
    return model


def open_runner(path_or_hub_id: str | os.PathLike[str] | None, settings: Settings) -> Runner:
    """With no path, the default model."""
    return Runner(read_gguf(resolve_model(path_or_hub_id)), settings)
