"""bitlane run"""

import io
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, suppress
from typing import Annotated, Any

from typer import Option

from bitlane.cli.model_options import Context, ModelOptions, with_model_options
from bitlane.cli.output import printable
from bitlane.engine import Model, Reply
from bitlane.errors import BitlaneError
from bitlane.text.chat import TEMPLATE_KEY
from bitlane.text.prompts import STDIN, read_text

Messages = list[dict[str, str]]


@with_model_options
def run(
    options: ModelOptions,
    prompt: Annotated[str | None, Option("-p", "--prompt", help="Answer this and exit.")] = None,
    file: Annotated[str | None, Option("-f", "--file", help="Read the prompt from a file; - is stdin.")] = None,
    system: Annotated[str | None, Option("-sys", "--system-prompt", help="The system message.")] = None,
    interactive: Annotated[bool, Option("-i", "-cnv", "--interactive", help="Chat, a line of stdin a turn.")] = False,
    raw: Annotated[bool, Option("-no-cnv", "--no-conversation", help="Do without the chat template.")] = False,
    thinking: Annotated[bool | None, Option("--thinking/--no-thinking", help="For models that think.")] = None,
    predict: Annotated[int, Option("-n", "--predict", "--n-predict", min=-1, help="Most tokens; -1 is any.")] = -1,
    context: Context = None,
    temp: Annotated[float | None, Option("--temp", "--temperature", help="Temperature; 0 is greedy.")] = None,
    top_k: Annotated[int | None, Option(help="0 turns it off.")] = None,
    top_p: Annotated[float | None, Option(help="1 turns it off.")] = None,
    min_p: Annotated[float | None, Option(help="0 turns it off.")] = None,
    presence_penalty: Annotated[float, Option(help="Taken from the logits of tokens already generated.")] = 0.0,
    frequency_penalty: Annotated[float, Option(help="The same, for each time that they were.")] = 0.0,
    repeat_penalty: Annotated[float | None, Option(help="Scales their logits down; 1 turns it off.")] = None,
    stop: Annotated[
        list[str] | None, Option("--stop", "-r", "--reverse-prompt", metavar="TEXT", help="Stop at this. Repeatable.")
    ] = None,
    seed: Annotated[int, Option("-s", "--seed", min=-1, help="-1 is a new one each time.")] = -1,
) -> None:
    """Answer one prompt, from -p, -f or a pipe, or else chat."""
    if prompt is not None and file is not None:
        raise BitlaneError("both -p and -f give a prompt; give one of them")
    if raw and system is not None:
        raise BitlaneError("-sys needs the chat template, which -no-cnv turns off; give one of them")
    if file is not None or (prompt is None and not interactive and not sys.stdin.isatty()):
        prompt = read_text(STDIN if file is None else file).removesuffix("\n")
    elif isinstance(sys.stdin, io.TextIOWrapper) and not sys.stdin.isatty():  # a chat's turns may come from a file
        sys.stdin.reconfigure(encoding="utf-8-sig", errors="surrogateescape", newline=None)
    runner = options.open(context)
    model = Model(runner)
    raw = raw or (TEMPLATE_KEY not in runner.file.metadata and system is None)
    sampling: dict[str, Any] = {"temperature": temp, "top_k": top_k, "top_p": top_p, "min_p": min_p}
    sampling |= {"presence_penalty": presence_penalty, "frequency_penalty": frequency_penalty}
    sampling |= {"repeat_penalty": repeat_penalty, "stop": stop, "seed": None if seed < 0 else seed}
    sampling = {name: value for name, value in sampling.items() if value is not None}  # the file may have its own
    sampling["max_tokens"] = None if predict < 0 else predict
    messages = [] if system is None else [{"role": "system", "content": system}]

    def ask(text: str, **changes: Any) -> Reply:
        if raw:
            return model.generate(text, **sampling | changes)
        return model.chat([*messages, {"role": "user", "content": text}], thinking=thinking, **sampling | changes)

    def take_turn(text: str) -> None:
        with closing(ask(text)) as reply:
            messages.extend([{"role": "user", "content": text}, {"role": "assistant", "content": _show(reply)}])
        print(_speeds(reply, runner.bytes_a_token), file=sys.stderr)

    ask("Hi" if prompt is None else prompt, max_tokens=0)  # only checks, so that a refusal is all that is printed
    print(f"{runner.file.path.name} on {runner.budget}, context {runner.context:,}", file=sys.stderr)
    if prompt is not None:
        take_turn(prompt)
    if prompt is None or interactive:
        _chat(messages, take_turn)


def _chat(messages: Messages, take_turn: Callable[[str], None]) -> None:
    """Ctrl-C drops the turn in progress, or leaves if there is none."""
    with suppress(ImportError):
        import readline  # noqa: F401, as importing it gives input() line editing
    print("Type a message. /clear forgets the chat, and /exit or Ctrl-D leaves.", file=sys.stderr)
    opening = [message for message in messages if message["role"] == "system"]
    with suppress(EOFError):
        while (text := input("\n> ")).strip() != "/exit":
            try:
                if text.strip() == "/clear":
                    messages[:] = opening
                elif text.strip():
                    take_turn(text)
            except KeyboardInterrupt:
                print("interrupted", file=sys.stderr)
            except BitlaneError as error:
                print(f"bitlane: {printable(str(error))}", file=sys.stderr)


def _speeds(reply: Reply, bytes_a_token: int) -> str:
    """Prompt tokens that were resumed from do not count, nor does the token that the prompt gave."""
    usage, (called, first, *_), ended = reply.usage, reply._request.times, reply._request.times[-1]
    read, written = usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens
    rate = max(0, written - 1) / (ended - first or 1)
    return (
        f"prompt: {read} tokens, {read / (first - called):.1f} tokens/s; "
        f"generation: {written} tokens, {rate:.1f} tokens/s, {rate * bytes_a_token / 1e9:.1f} GB/s"
    )


def _show(pieces: Iterator[str]) -> str:
    reply = ""
    try:
        for piece in pieces:
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
            reply += piece
    finally:
        print(flush=True)
    return reply
