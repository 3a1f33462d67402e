"""The tools of /v1/responses as plain functions, which are all that a model knows."""

from typing import Any

from bitlane.server.errors import ApiError, unsupported
from bitlane.server.protocols.base import function_tool, new_id, parse_arguments
from bitlane.server.wire import Json

_RAW_TEXT = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}


class ResponseTools:
    """Namespaces are flattened, and a custom tool takes one string. Hosted tools, such as web_search, are skipped."""

    def __init__(self, tools: list[Any]) -> None:
        self.functions: list[Json] = []
        self._origins: dict[str, Json] = {}  # by flat name, what a call must say of its tool
        for index, tool in enumerate(tools):
            match tool:
                case {"type": "namespace", "name": str(namespace), "tools": list(members)}:
                    for place, member in enumerate(members):
                        preface = None if place else tool.get("description")  # the model need read it only once
                        self._add(member, namespace, f"tools.{index}.tools.{place}", preface)
                case _:
                    self._add(tool, None, f"tools.{index}")

    def choice(self, choice: Any) -> Any:
        match choice:
            case str():
                return choice
            case {"type": "function" | "custom", "name": str(name)}:
                return {"type": "function", "function": {"name": flat_name(choice.get("namespace"), name)}}
            case {"type": "allowed_tools", "tools": list(tools)}:
                allowed = {"mode": choice.get("mode"), "tools": ResponseTools(tools).functions}
                return {"type": "allowed_tools", "allowed_tools": allowed}
        raise unsupported("tool_choice", "give auto, none, required, or a function or custom tool")

    def call(self, name: str, call_id: str) -> Json:
        """The output item, still empty."""
        origin = self._origins.get(name, {"type": "function_call", "name": name})
        empty = "arguments" if origin["type"] == "function_call" else "input"
        return {"id": new_id("fc_"), "call_id": call_id, **origin, empty: ""}

    def _add(self, tool: Any, namespace: str | None, param: str, preface: object = None) -> None:
        match tool:
            case {"type": "function", "name": str(name)}:
                kind, description, parameters = "function_call", tool.get("description"), tool.get("parameters")
            case {"type": "custom", "name": str(name)}:
                kind, description, parameters = "custom_tool_call", _custom_description(tool), _RAW_TEXT
            case {"type": str(hosted)} if hosted not in ("function", "custom", "namespace"):
                return
            case _:
                raise ApiError(f"{param} is not a tool; give it a type and a name", param)
        flat = flat_name(namespace, name)
        description = f"{preface}\n\n{description or ''}".strip() if preface else description
        self.functions.append(function_tool(flat, description, parameters, tool.get("strict")))
        self._origins[flat] = {"type": kind, "name": name} | ({"namespace": namespace} if namespace else {})


def flat_name(namespace: object, name: str) -> str:
    return f"{str(namespace).removesuffix('__')}__{name}" if namespace else name


def custom_input(arguments: str) -> str:
    text = parse_arguments(arguments).get("input")
    return text if isinstance(text, str) else arguments


def _custom_description(tool: Json) -> str:
    description = str(tool.get("description") or "")
    match tool.get("format"):
        case {"type": "grammar", "syntax": str(syntax), "definition": str(definition)}:
            return f"{description}\n\nThe input must match this {syntax} grammar:\n{definition}"
    return description
