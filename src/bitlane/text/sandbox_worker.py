"""The process in which a chat template runs. It imports nothing of Bitlane, so that it starts quickly.

Each line of its input is a template and its variables, and each line of its output says how that went. Both are JSON.
"""

import functools
import json
import resource
import signal
import sys
from datetime import datetime
from pathlib import Path
from typing import NoReturn

from jinja2 import Template, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

MIB = 2**20


class Refusal(Exception):
    """A template's own verdict on the messages."""


class GenerationTag(Extension):
    """{% generation %} marks the assistant's words for training. Here it only has to render them."""

    tags = {"generation"}  # noqa: RUF012, as Extension declares it

    def parse(self, parser: Parser) -> list[nodes.Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def refuse(reason: object) -> NoReturn:
    raise Refusal(reason)


@functools.cache
def compiled(source: str) -> Template:
    """In the dialect of transformers, for which templates are written."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, GenerationTag]
    )
    sandbox.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    sandbox.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    sandbox.globals["raise_exception"] = refuse
    return sandbox.from_string(source)


def outcome(request: bytes, own_bytes: int) -> tuple[str, str]:
    """The limits grow with the request. When the time is up, SIGPROF ends this process."""
    signal.setitimer(signal.ITIMER_PROF, 3 + len(request) / MIB)
    limit_memory(own_bytes + 128 * MIB + 32 * len(request))
    try:
        source, variables = json.loads(request)
        text = compiled(source).render(variables)
    except Refusal as refusal:
        return "refused", str(refusal)[:500]
    except MemoryError:
        return "too large", ""
    except Exception as error:  # a template is a program, and can fail in any way
        return "failed", str(error)[:500]
    return ("rendered", text) if len(text) < MIB + 8 * len(request) else ("too large", "")


def limit_memory(most: int | None) -> None:
    ceiling = resource.getrlimit(resource.RLIMIT_AS)[1]
    is_lower = most is not None and (ceiling == resource.RLIM_INFINITY or most < ceiling)
    resource.setrlimit(resource.RLIMIT_AS, (most if most and is_lower else ceiling, ceiling))


def main() -> None:
    signal.signal(signal.SIGPROF, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGPROF])
    own_bytes = int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()
    for request in sys.stdin.buffer:
        result = outcome(request, own_bytes)
        limit_memory(None)  # the next request may be of any size
        signal.setitimer(signal.ITIMER_PROF, 0)
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
