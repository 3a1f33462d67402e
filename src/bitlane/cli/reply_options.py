"""The options that shape a reply: of each in `run`, and by default in `serve`."""

import json
import re
from dataclasses import dataclass
from typing import Annotated, Any, Literal

from typer import Option

from bitlane.cli.flags import BadFlag, require_one
from bitlane.text.prompts import read_text

RANDOM_SEEDS = (-1, 2**32 - 1)  # as in llama.cpp


@dataclass(frozen=True, kw_only=True)
class ReplyOptions:
    predict: Annotated[int, Option("-n", "--predict", "--n-predict", min=-2, help="Most tokens; -1 is any.")] = -1
    temp: Annotated[float | None, Option("--temp", "--temperature", help="Temperature; 0 is greedy.")] = None
    top_k: Annotated[int | None, Option(help="0 or -1 turns it off.")] = None
    top_p: Annotated[float | None, Option(help="1 turns it off.")] = None
    min_p: Annotated[float | None, Option(help="0 turns it off.")] = None
    presence_penalty: Annotated[float | None, Option(help="Taken from the logits of tokens already generated.")] = None
    frequency_penalty: Annotated[float | None, Option(help="The same, for each time that they were.")] = None
    repeat_penalty: Annotated[float | None, Option(help="Scales their logits down; 1 turns it off.")] = None
    logit_bias: Annotated[
        list[str] | None, Option("-l", "--logit-bias", metavar="ID+BIAS", help="Such as 7+1.5 or 7-inf. Repeatable.")
    ] = None
    seed: Annotated[int, Option("-s", "--seed", min=-1, help="-1 is a new one each time.")] = -1
    stop: Annotated[
        list[str] | None, Option("--stop", "-r", "--reverse-prompt", metavar="TEXT", help="Stop at this. Repeatable.")
    ] = None
    json_schema: Annotated[str | None, Option("-j", "--json-schema", help="Reply in JSON of this schema.")] = None
    json_schema_file: Annotated[str | None, Option("-jf", "--json-schema-file", help="The same, from a file.")] = None
    thinking: Annotated[bool | None, Option("--thinking/--no-thinking", help="For models that think.")] = None
    reasoning: Annotated[Literal["on", "off", "auto"], Option("-rea", "--reasoning", help="The same.")] = "auto"
    reasoning_budget: Annotated[int, Option(min=-1, help="Most tokens of a thought; -1 is any.")] = -1
    reasoning_effort: Annotated[str, Option(help="For templates that take one, such as low or high.")] = "default"
    chat_template_kwargs: Annotated[str, Option(metavar="JSON", help="More variables for the template.")] = "{}"

    def sampling(self) -> dict[str, Any]:
        """Options of `generate` and `chat`. Those not given are left out, as the file may have its own."""
        options = {
            "temperature": self.temp,
            "top_k": self.top_k and max(self.top_k, 0),
            "top_p": self.top_p,
            "min_p": self.min_p,
            "presence_penalty": self.presence_penalty,
            "frequency_penalty": self.frequency_penalty,
            "repeat_penalty": self.repeat_penalty,
            "logit_bias": self.logit_bias and dict(map(_bias, self.logit_bias)),
            "seed": None if self.seed in RANDOM_SEEDS else self.seed,
            "stop": self.stop,
            "schema": self._schema(),
        }
        limit = {"max_tokens": None if self.predict < 0 else self.predict}
        return limit | {name: value for name, value in options.items() if value is not None}

    def _schema(self) -> dict[str, Any] | None:
        require_one("-j", self.json_schema, "-jf", self.json_schema_file)
        if self.json_schema_file is not None:
            return _object(self.json_schema_file, read_text(self.json_schema_file))
        return None if self.json_schema is None else _object("--json-schema", self.json_schema)

    def turn(self) -> dict[str, Any]:
        """The options that only `chat` has."""
        variables = _object("--chat-template-kwargs", self.chat_template_kwargs)
        if self.reasoning_effort != "default":
            variables["reasoning_effort"] = self.reasoning_effort
        thinking = {"on": True, "off": False, "auto": variables.pop("enable_thinking", None)}[self.reasoning]
        return {
            "thinking": thinking if self.thinking is None else self.thinking,
            "thinking_budget": None if self.reasoning_budget < 0 else self.reasoning_budget,
            "variables": variables,
        }


def _bias(text: str) -> tuple[int, float]:
    if not (parts := re.fullmatch(r"([0-9]{1,9})([-+](?:[0-9]+\.?[0-9]*|\.[0-9]+|inf))", text)):
        raise BadFlag(f"--logit-bias is {text!r:.40}; give a token id and a signed number, such as 7+1.5")
    return int(parts[1]), float(parts[2])


def _object(source: str, text: str) -> dict[str, Any]:
    try:
        parsed = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadFlag(f"{source} is not JSON: {error if text.strip() else 'it is empty'}; give a JSON object") from None
    if not isinstance(parsed, dict):
        raise BadFlag(f"{source} is {text!r:.40}; give a JSON object")
    return parsed
