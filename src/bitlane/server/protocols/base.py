"""What the protocols share."""

import secrets
import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic, Literal, Self, TypeVar

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, model_validator
from pydantic_core import from_json

from bitlane.engine import Model, Reply, Update
from bitlane.server.errors import ApiError, unsupported
from bitlane.server.job import Job
from bitlane.server.settings import MAX_STOP_LENGTH, MAX_STOPS, ServerSettings
from bitlane.server.wire import Event, Json

Request = TypeVar("Request")
# JSON has one type of number, and some clients write 100 as 100.0.
Whole = Annotated[int, BeforeValidator(lambda value: int(value) if type(value) is float and value % 1 == 0 else value)]
Count = Annotated[Whole, Field(ge=0)]
# Without `fail_fast`, a million bad items would be a million errors, which take minutes and gigabytes.
Objects = Annotated[list[Json], Field(fail_fast=True)]
Biases = Annotated[dict[Annotated[str, Field(pattern=r"^[0-9]{1,9}$")], float], Field(fail_fast=True)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Stops = Annotated[
    list[Annotated[str, Field(max_length=MAX_STOP_LENGTH)]],
    Field(max_length=MAX_STOPS, fail_fast=True),
    BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop),
]

# Other servers' samplers and grammars, each with the values that turn it off.
_FOREIGN: dict[str, tuple[Any, ...]] = {
    **dict.fromkeys(("mirostat", "dry_multiplier", "xtc_probability", "dynatemp_range", "min_tokens", "n_probs"), (0,)),
    **dict.fromkeys(("guided_json", "guided_regex", "guided_choice", "guided_grammar", "structured_outputs"), ()),
    **dict.fromkeys(("include_stop_str_in_output", "truncate_prompt_tokens", "allowed_token_ids"), (False,)),
    **dict.fromkeys(("grammar", "lora", "stop_token_ids", "bad_words", "use_beam_search"), ("", [], False)),
    **dict.fromkeys(("typical_p", "n_cmpl"), (1,)),
    "top_n_sigma": (-1, 0),
}


class Fields(BaseModel):
    """Unknown fields are ignored. Those in `refused` would change the answer, unless they have a value listed there."""

    model_config = ConfigDict(strict=True, allow_inf_nan=False)
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {}

    @model_validator(mode="before")
    @classmethod
    def _refuse(cls, fields: Any) -> Any:
        for name, harmless in (_FOREIGN | cls.refused).items() if isinstance(fields, dict) else ():
            if fields.get(name) not in (None, *harmless):
                raise unsupported(name)
        return fields


class Query(Fields, ABC):
    """A request that generates nothing."""

    @abstractmethod
    def answer(self, model: Model, settings: ServerSettings) -> Json: ...


class Reasoning(Fields):
    refused: ClassVar[dict[str, tuple[Any, ...]]] = {"mode": ("standard",)}

    effort: Effort | None = None


class Generation(Fields, ABC):
    """A request for text. Every protocol takes all the sampling options, as llama-server's do."""

    stream: bool = False
    temperature: float | None = None
    top_k: Whole | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    repeat_penalty: float | None = None
    repetition_penalty: float | None = None
    logit_bias: Biases | None = None
    seed: Whole | None = None
    ignore_eos: bool = False

    @abstractmethod
    def job(self) -> Job: ...

    @abstractmethod
    def writer(self, served: "Served") -> "Writer[Self]": ...

    def sampling(self) -> Json:
        same = {"temperature", "top_p", "min_p", "presence_penalty", "frequency_penalty", "seed"}
        biases = self.logit_bias
        return {name: getattr(self, name) for name in same} | {
            "top_k": 0 if self.top_k == -1 else self.top_k,
            "repeat_penalty": first(self.repeat_penalty, self.repetition_penalty),
            "logit_bias": None if biases is None else {int(id): bias for id, bias in biases.items()},
        }


class Conversation(Generation):
    """A request for the assistant's next turn."""

    reasoning: Reasoning = Reasoning()
    chat_template_kwargs: Json = {}
    reasoning_budget_tokens: Whole | None = None
    thinking_budget_tokens: Whole | None = None

    def reasoning_options(self, effort: Effort | None, thinking: bool | None = None, budget: int | None = None) -> Json:
        variables = ({} if effort in (None, "none") else {"reasoning_effort": effort}) | self.chat_template_kwargs
        budget = first(budget, self.reasoning_budget_tokens, self.thinking_budget_tokens)
        return {
            "thinking": first(variables.pop("enable_thinking", None), thinking, effort and effort != "none"),
            "thinking_budget": None if budget == -1 else budget,
            "variables": variables or None,
        }


@dataclass(frozen=True)
class Served:
    model: Model
    alias: str
    replies: list[Reply]


class Writer(ABC, Generic[Request]):
    """It gets each reply's updates and then its finish, streamed or not. Unstreamed, the events are dropped."""

    id_prefix: ClassVar[str]

    def __init__(self, request: Request, served: Served) -> None:
        self.request, self.model, self.alias, self.replies = request, served.model, served.alias, served.replies
        self.id, self.created = new_id(self.id_prefix), int(time.time())

    def begin(self) -> Iterator[Event]:
        yield from ()

    @abstractmethod
    def update(self, index: int, update: Update) -> Iterator[Event]: ...

    @abstractmethod
    def finish(self, index: int) -> Iterator[Event]: ...

    def end(self) -> Iterator[Event]:
        yield from ()

    @abstractmethod
    def fail(self, error: ApiError) -> Iterator[Event]: ...

    @abstractmethod
    def whole(self) -> Json: ...


def new_id(prefix: str) -> str:
    return prefix + secrets.token_hex(12)


def first(*values: Any) -> Any:
    return next((value for value in values if value is not None), None)


def text_of(content: Any, param: str) -> str:
    """Content is a string, null, or a list of parts."""
    match content:
        case str() | None:
            return content or ""
        case list():
            return "".join(_text_of_part(part, f"{param}.{index}") for index, part in enumerate(content))
    raise ApiError(f"{param} is not text; give a string, or a list of text parts", param)


def _text_of_part(part: Any, param: str) -> str:
    match part:
        case {"type": "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if not kind.endswith("text"):
            raise ApiError(f"{param} has the type {kind!r:.40}, and the model reads only text; leave it out", param)
    raise ApiError(f'{param} is not a text part; give {{"type": "text", "text": ...}}', param)


def schema_of(format: Json | None, param: str) -> Json | None:
    """The schema in any protocol's description of an output format."""
    match format:
        case None | {"type": "text"}:
            return None
        case {"type": "json_schema", "json_schema": {"schema": dict(schema)}}:
            return schema
        case {"type": "json_schema" | "json_object", "schema": dict(schema)}:
            return schema
        case {"type": "json_object"}:
            return {"type": "object"}
    raise ApiError(f"{param} is not a format; give the type text or json_object, or json_schema with a schema", param)


def function_tool(name: str, description: Any, parameters: Any, strict: Any = None) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, "strict": strict or None}
    return {"type": "function", "function": function}


def function_call(id: Any, name: str, arguments: Any) -> Json:
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def parse_arguments(arguments: str) -> Json:
    """An object, even for a call that was cut short or is no JSON."""
    try:
        parsed = from_json(arguments, allow_partial="trailing-strings", allow_inf_nan=False)
    except ValueError:
        parsed = None
    if isinstance(parsed, dict):
        return parsed
    return {"arguments": arguments} if arguments else {}
