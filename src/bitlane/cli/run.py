"""bitlane run"""

import gc
import io
import re
import select
import sys
from contextlib import suppress
from typing import Annotated

from typer import Option

from bitlane.cli.chat import Conversation, Session
from bitlane.cli.flags import require_one
from bitlane.cli.model_options import Context, ModelOptions
from bitlane.cli.options import with_option_groups
from bitlane.cli.output import note
from bitlane.cli.reply_options import ReplyOptions
from bitlane.engine import Model
from bitlane.errors import BitlaneError
from bitlane.text.chat import TEMPLATE_KEY
from bitlane.text.prompts import STDIN, read_text

PATIENCE_SECONDS = 2  # for a pipe, before the user is told what the wait is for
YOUNG_OBJECTS = 100_000  # between collections; at Python's few hundred, they take a quarter of the start
_ESCAPES = {"n": "\n", "r": "\r", "t": "\t", "'": "'", '"': '"', "\\": "\\"}


@with_option_groups
def run(
    options: ModelOptions,
    replies: ReplyOptions,
    prompt: Annotated[str | None, Option("-p", "--prompt", help="Answer this, and what is piped in, and exit.")] = None,
    file: Annotated[str | None, Option("-f", "--file", help="Read the prompt from a file; - is stdin.")] = None,
    system: Annotated[str | None, Option("-sys", "--system-prompt", help="The system message.")] = None,
    system_file: Annotated[str | None, Option("-sysf", "--system-prompt-file", help="The same, from a file.")] = None,
    escape: Annotated[bool, Option("-e", "--escape", help=r"Read \n and \t in -p and -sys as escapes.")] = False,
    interactive: Annotated[
        bool,
        Option("-i", "-if", "-cnv", "--interactive", "--interactive-first", "--conversation", help="Chat in any case."),
    ] = False,
    single_turn: Annotated[bool, Option("-st", "--single-turn", help="Exit after the first reply.")] = False,
    multiline: Annotated[
        bool, Option("-mli", "--multiline-input", help="Enter starts a line; Alt-Enter sends.")
    ] = False,
    history: Annotated[str | None, Option(metavar="FILE", help="Keep what is typed there, for later chats.")] = None,
    raw: Annotated[bool, Option("-no-cnv", "--no-conversation", help="Do without the chat template.")] = False,
    context: Context = None,
) -> None:
    """Answer one prompt, from -p, -f or a pipe, or else chat."""
    require_one("-p", prompt, "-f", file)
    require_one("-sys", system, "-sysf", system_file)
    if escape:
        prompt, system = (text and _unescaped(text) for text in (prompt, system))
    system = system if system_file is None else _contents(system_file)
    if raw and system is not None:
        raise BitlaneError("-sys needs the chat template, which -no-cnv turns off; give one of them")
    sampling, turn = replies.sampling(), replies.turn()
    prompt = _whole_prompt(prompt, file, interactive)

    gc.set_threshold(YOUNG_OBJECTS)
    runner = options.open(context)
    raw = raw or (TEMPLATE_KEY not in runner.file.metadata and system is None)
    conversation = Conversation(Model(runner), system, sampling, None if raw else turn)
    conversation.check(prompt or "Hi")  # so that a refusal is all that is printed
    note(f"{runner.file.path.name} on {runner.budget}, context {runner.context:,}")
    session = Session(conversation, runner.bytes_a_token, is_markdown=not raw and "schema" not in sampling)
    if prompt is None or (interactive and not single_turn):
        session.chat(prompt, history, multiline=multiline, single_turn=single_turn)
    else:
        session.answer(prompt)


def _whole_prompt(prompt: str | None, file: str | None, interactive: bool) -> str | None:
    """None if a chat starts without one."""
    if file is not None:
        prompt = _contents(file)
    elif not interactive and not sys.stdin.isatty():
        with suppress(OSError):  # it may be no file of the system's
            if not select.select([sys.stdin], [], [], PATIENCE_SECONDS)[0]:
                note("waiting for standard input; to do without it, add </dev/null")
        prompt = "\n\n".join(filter(None, (prompt, _contents(STDIN))))
    if prompt is not None and not prompt.strip():
        raise BitlaneError("the prompt is empty; give some text with -p, with -f or through a pipe")
    if interactive and file != STDIN and isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)  # turns, from any file
    return prompt


def _contents(path_or_stdin: str) -> str:
    return read_text(path_or_stdin).removesuffix("\n")


def _unescaped(text: str) -> str:
    return re.sub(r"\\(.)", lambda escape: _ESCAPES.get(escape[1], escape[0]), text)
