"""The tools that a request offers, and which of them it lets the model call."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Self

from bitlane.errors import BitlaneError
from bitlane.text.schemas import JSON_TYPES, Schema, branches, checked_json, json_rule, moved

EXAMPLE = '{"type": "function", "function": {"name": "f", "parameters": {...}}}'


@dataclass(frozen=True)
class Tool:
    name: str
    parameters: Schema
    strict: bool = False

    def loosened(self) -> Self:
        """The tool with any arguments."""
        return replace(self, parameters={"type": "object", "additionalProperties": True})

    @cached_property
    def forms(self) -> list[Schema]:
        """The objects that the arguments may be. Nearly always there is one."""
        return branches(self.parameters, self.parameters)

    def alternatives(self, parameter: str) -> list[Schema]:
        """What a parameter's value may be, as far as the schema names types."""
        schemas = [properties(form).get(parameter, form.get("additionalProperties")) for form in self.forms]
        return [part for schema in schemas for part in branches(schema, self.parameters) if "type" in part]

    def value_rule(self, part: Schema) -> str:
        """Lark for a part of the parameters' schema, as JSON."""
        if "$ref" in str(part):
            part = moved(part, "/$defs/tool") | {"$defs": {"tool": moved(self.parameters, "/$defs/tool")}}
        return json_rule(part, exact=self.strict)


def properties(schema: Schema) -> Schema:
    found = schema.get("properties")
    return found if isinstance(found, dict) else {}


def required(schema: Schema) -> list[str]:
    found = schema.get("required")
    return list(dict.fromkeys(map(str, found))) if isinstance(found, list) else []


def simplified(definition: dict[str, Any]) -> dict[str, Any]:
    """For a template that knows few schemas: each parameter has one type, and all else goes into descriptions."""

    def described(schema: Schema, *shown: str) -> str:
        rest = {key: value for key, value in schema.items() if key not in ("description", *shown)}
        return f"{schema.get('description') or ''} {json.dumps(rest, ensure_ascii=False) if rest else ''}".strip()

    def parameter(name: str, schema: Any) -> Schema:
        kinds = (part["type"] for part in tool.alternatives(name))
        kind = next((kind for kind in kinds if kind != "null" and kind in JSON_TYPES.values()), "string")
        schema = schema if isinstance(schema, dict) else {}
        return {"type": kind, "description": described(schema, "type" if schema.get("type") == kind else "")}

    tool = _tool(definition, 0)
    whole = tool.parameters | {"description": definition["function"].get("description")}
    fields = {name: parameter(name, schema) for name, schema in properties(whole).items()}
    function = {
        "name": tool.name,
        "description": described(whole, "type", "properties", "required", "$schema"),
        "parameters": {"type": "object", "properties": fields, "required": required(whole)},
    }
    return {"type": "function", "function": function}


@dataclass(frozen=True)
class Toolbox:
    """`definitions` go into the prompt, and `tools` may be called."""

    definitions: list[dict[str, Any]] = field(default_factory=list)
    tools: dict[str, Tool] = field(default_factory=dict)
    required: bool = False
    parallel: bool = True

    @property
    def needs_grammar(self) -> bool:
        """Otherwise the model writes its calls as it likes, and the parser makes the best of them."""
        return bool(self.tools) and (self.required or not self.parallel or any(t.strict for t in self.tools.values()))

    @classmethod
    def checked(cls, definitions: Sequence[Mapping[str, Any]] | None, choice: object, parallel: object) -> Self:
        if not isinstance(definitions, list | tuple | None):
            raise BitlaneError(f"tools is {definitions!r:.40}; give a list, with each as {EXAMPLE}")
        if not isinstance(parallel, bool):
            raise BitlaneError(f"parallel_tool_calls is {parallel!r:.40}; give True or False")
        plain = checked_json(definitions or [], "tools")
        tools = {tool.name: tool for tool in (_tool(definition, index) for index, definition in enumerate(plain))}
        for each in plain:  # templates test whether a key is there
            each["function"] = {key: value for key, value in each["function"].items() if value is not None}
        match choice:
            case "none":
                return cls()
            case "auto" | None:
                return cls(plain, tools, False, parallel)
            case "required" if tools:
                return cls(plain, tools, True, parallel)
            case {"function": {"name": name}}:
                return cls(plain, _chosen(tools, [name]), True, False)
            case {"allowed_tools": {"mode": "auto" | "required" as mode, "tools": [_, *_] as allowed}}:
                names = [_tool(definition, index).name for index, definition in enumerate(allowed)]
                chosen = _chosen(tools, names)
                return cls(
                    [one for one in plain if one["function"]["name"] in chosen], chosen, mode != "auto", parallel
                )
            case "required":
                raise BitlaneError('tool_choice is "required", and there are no tools; give some')
        raise BitlaneError(
            f'tool_choice is {choice!r:.60}; give "auto", "none", "required", '
            'or {"type": "function", "function": {"name": ...}}'
        )


def _tool(definition: object, index: int) -> Tool:
    match definition:
        case {"function": {"name": str(name)} as function} if name:
            parameters = function.get("parameters") or {}
            if isinstance(parameters, dict):
                return Tool(name, {"type": "object"} | parameters, function.get("strict") is True)
    raise BitlaneError(f"tools[{index}] is not a function with a name and a schema; give {EXAMPLE}")


def _chosen(tools: dict[str, Tool], names: list[Any]) -> dict[str, Tool]:
    for name in names:
        if not isinstance(name, str) or name not in tools:
            raise BitlaneError(f"tool_choice names {name!r:.60}, which is not in tools; name one that is")
    return {name: tools[name] for name in names}
