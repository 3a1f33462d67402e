"""Replies of a real model at temperature 1 over many schemas, through `bitlane serve` and the openai package.

Fails unless each one validates, or was cut by the limit.
"""

import argparse
import json
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import jsonschema
from openai import OpenAI
from servers import BITLANE_SERVE, running


def record(**properties: Any) -> dict[str, Any]:
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


def array(items: Any, **limits: int) -> dict[str, Any]:
    return {"type": "array", "items": items, **limits}


WORD, DIGIT = {"type": "string", "maxLength": 12}, {"type": "integer", "minimum": 0, "maximum": 9}
SCHEMAS = [
    {"type": "boolean"},
    {"type": "integer", "minimum": -40, "exclusiveMaximum": 50, "multipleOf": 5},
    {"type": "number", "minimum": 0.25, "maximum": 1.5},
    {"type": "string", "minLength": 3, "maxLength": 20},
    {"type": "string", "pattern": "^[A-Z]{2}-[0-9]{3}$"},
    {"type": "string", "format": "date"},
    {"type": "string", "format": "ipv4"},
    {"enum": ["rød", "緑", 'say "blue"', 3, None]},
    {"type": ["integer", "null"], "maximum": 99, "minimum": 1},
    {"type": "object"},
    array(DIGIT, minItems=2, maxItems=4),
    array(array({"type": "boolean"}, maxItems=2), minItems=1, maxItems=2),
    {"type": "array", "prefixItems": [WORD, DIGIT], "items": False, "minItems": 2},
    record(name={"type": "string"}, age={"type": "integer"}),
    record(city=record(name=WORD, capital={"type": "boolean"}), tags=array(WORD, maxItems=2)),
    record(title=WORD, year=DIGIT) | {"required": ["year"]},
    {"type": "object", "additionalProperties": DIGIT, "maxProperties": 2},
    {"oneOf": [record(kind={"const": "cat"}, lives=DIGIT), record(kind={"const": "dog"}, trick=WORD)]},
    {"allOf": [{"type": "integer", "minimum": 10}, {"maximum": 20}]},
    {"$defs": {"link": record(n=DIGIT, next={"anyOf": [{"$ref": "#/$defs/link"}, {"type": "null"}]})}}
    | {"$ref": "#/$defs/link"},
]


def outcome(client: OpenAI, schema: dict[str, Any], seed: int) -> str:
    (choice,) = client.chat.completions.create(
        model="any",
        messages=[{"role": "user", "content": "Make up a short example, in JSON."}],
        response_format={"type": "json_schema", "json_schema": {"name": "example", "schema": schema}},
        temperature=1,
        seed=seed,
        max_tokens=48,
        extra_body={"top_k": 0, "top_p": 1, "min_p": 0},
    ).choices
    if choice.finish_reason == "length":
        return "length"
    try:
        jsonschema.validate(json.loads(choice.message.content), schema, format_checker=jsonschema.FormatChecker())
    except (ValueError, jsonschema.ValidationError):
        return f"FAILED: {choice.message.content!r} for {schema}"
    return "valid"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", nargs="?", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("-t", "--threads", type=int, default=2)
    parser.add_argument("--replies", type=int, default=10, help="for each schema")
    args = parser.parse_args()
    with running(*BITLANE_SERVE, "-m", args.model, "-t", args.threads, "-c", 256) as server:
        client, schemas = OpenAI(base_url=f"{server.url}/v1", api_key="none"), SCHEMAS * args.replies
        with ThreadPoolExecutor(16) as pool:
            outcomes = Counter(pool.map(outcome, [client] * len(schemas), schemas, range(len(schemas))))
    print(dict(outcomes))
    if outcomes.keys() - {"valid", "length"}:
        raise SystemExit("a reply broke its schema")


if __name__ == "__main__":
    main()
