"""The options that several commands share, and how a command takes a group of them."""

import inspect
from collections.abc import Callable
from dataclasses import is_dataclass
from functools import wraps
from typing import Annotated, Any

from typer import Option

Threads = Annotated[int | None, Option("-t", "--threads", help="CPU threads. By default, one a core.")]
Disable = Annotated[list[str] | None, Option("--disable", metavar="KERNEL", help="Do without this kernel. Repeatable.")]
Json = Annotated[bool, Option("--json", help="Print JSON.")]


def with_option_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer the fields of each parameter that is a dataclass. The command's own parameters win over those."""
    declared = inspect.signature(command).parameters
    groups: dict[str, Any] = {name: p.annotation for name, p in declared.items() if is_dataclass(p.annotation)}
    own = {name: p.replace(kind=p.KEYWORD_ONLY) for name, p in declared.items() if name not in groups}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}

    def gathered(**given: Any) -> None:
        built = {name: groups[name](**{f: given.pop(f) for f in fields[name] if f not in own}) for name in groups}
        command(**built, **given)

    parameters = {name: field for group in fields.values() for name, field in group.items()} | own
    wrapper = wraps(command)(gathered)
    wrapper.__signature__ = inspect.Signature(list(parameters.values()))  # type: ignore[attr-defined]
    wrapper.__annotations__ = {name: parameter.annotation for name, parameter in parameters.items()}
    return wrapper
