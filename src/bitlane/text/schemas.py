"""JSON schemas: their limits, what they say of a value's type, and their place in a grammar."""

import json
from collections.abc import Iterator, Mapping
from typing import Any

from bitlane.errors import BitlaneError

Schema = dict[str, Any]

MAX_SCHEMA_BYTES = 2**20
MAX_DEPTH = 64
JSON_TYPES = {
    str: "string",
    bool: "boolean",
    int: "integer",
    float: "number",
    list: "array",
    dict: "object",
    type(None): "null",
}
_CONTAINERS = (dict, list, tuple)
# With whitespace unbounded, a small model may write nothing else.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ?", "key_separator": ": ?"}


def checked_schema(schema: object, name: str = "schema") -> Schema:
    """`schema` as plain JSON, within the limits."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    if not isinstance(schema, Mapping):
        raise BitlaneError(f"{name} is {schema!r:.40}; give a JSON schema as a dict")
    return dict(checked_json(dict(schema), name))


def checked_json(value: object, name: str) -> Any:
    """A copy that later changes to `value` do not reach."""
    if is_too_deep(value):
        raise BitlaneError(f"{name} nests deeper than the limit of {MAX_DEPTH}; flatten it")
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False).encode()
    except (TypeError, ValueError) as error:
        raise BitlaneError(f"{name} is not JSON: {error}; give dicts, lists, text and finite numbers") from error
    if len(text) > MAX_SCHEMA_BYTES:
        raise BitlaneError(f"{name} is larger than the limit of {MAX_SCHEMA_BYTES >> 20} MiB; give a smaller one")
    return json.loads(text)


def is_too_deep(value: object) -> bool:
    level = [value]
    for _ in range(MAX_DEPTH + 1):
        containers = {id(item): item for item in level if isinstance(item, _CONTAINERS)}.values()
        if not containers:
            return False
        level = [inner for item in containers for inner in (item.values() if isinstance(item, dict) else item)]
    return True


def branches(schema: object, root: Schema) -> list[Schema]:
    """The alternatives of a part of `root`, each with one "type", or with none if it names none."""
    followed = set[str]()

    def split(schema: Any) -> Iterator[Schema]:
        def joined(key: str, parts: list[Any]) -> Iterator[Schema]:
            rest = {name: value for name, value in schema.items() if name != key}
            for part in parts:
                yield from split(rest | part if isinstance(part, dict) else rest)

        match schema:
            case {"$ref": str(pointer)} if pointer not in followed and len(followed) < MAX_DEPTH:
                followed.add(pointer)
                target = _resolve(pointer, root)
                yield from [schema] if target is None else joined("$ref", [target])
            case {"allOf": [only]}:
                yield from joined("allOf", [only])
            case {"anyOf": list(parts)} if "oneOf" not in schema:
                yield from joined("anyOf", parts)
            case {"oneOf": list(parts)} if "anyOf" not in schema:
                yield from joined("oneOf", parts)
            case {"const": value}:
                yield {"const": value, "type": JSON_TYPES[type(value)]}
            case {"enum": list(values)}:
                yield from ({"const": value, "type": JSON_TYPES[type(value)]} for value in values)
            case {"type": list(types)}:
                yield from (schema | {"type": str(name)} for name in types)
            case _:
                yield schema if isinstance(schema, dict) else {}

    return list(split(schema))


def _resolve(pointer: str, root: Schema) -> Any:
    """Only what is inside `root`. Nothing is ever fetched."""
    document, *path = pointer.split("/")
    target: Any = root if document == "#" else None
    for key in path:
        target = target.get(key.replace("~1", "/").replace("~0", "~")) if isinstance(target, dict) else None
    return target


def moved(schema: Schema, path: str) -> Schema:
    """`schema` for use at `path` inside another, with its references moved along."""
    text = json.dumps({key: value for key, value in schema.items() if key not in ("$id", "$schema")})
    return dict(
        json.loads(text.replace('"$ref": "#/', f'"$ref": "#{path}/').replace('"$ref": "#"', f'"$ref": "#{path}"'))
    )


def json_rule(schema: Schema, *, exact: bool = True) -> str:
    """An expression of llguidance's Lark. Unless `exact`, it passes over the keywords that it cannot enforce."""
    options = _LAYOUT | {"lenient": not exact, "coerce_one_of": not exact}
    return f"%json {json.dumps(schema | {'x-guidance': options})}"


def literal(text: str) -> str:
    """`text` in Lark, or as a JSON string."""
    return json.dumps(text, ensure_ascii=False)
