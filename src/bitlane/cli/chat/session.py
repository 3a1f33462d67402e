"""Taking turns and commands, and showing the replies."""

import re
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress

from bitlane.cli.chat.conversation import Conversation
from bitlane.cli.output import is_screen, note, printable
from bitlane.engine import Reply
from bitlane.errors import BitlaneError

COMMANDS = {
    "/retry": "answer again",
    "/clear": "forget the chat",
    "/save FILE": "write it, as JSON",
    "/load FILE": "go on with one",
    "/help": "show this",
    "/exit": "leave; so does Ctrl-D",
}
# All else is a message, such as Qwen's /no_think or a path.
_COMMAND = re.compile(r"""(/retry|/clear|/help|/exit)|(/save|/load)(?: +(['"]?)(.+)\3)?""")


class Session:
    def __init__(self, conversation: Conversation, bytes_a_token: int, *, is_markdown: bool) -> None:
        self._conversation, self._bytes_a_token, self._is_markdown = conversation, bytes_a_token, is_markdown

    def answer(self, text: str | None) -> None:
        """With None, the last message again."""
        reply, forgotten = self._conversation.ask(text)
        with closing(reply):
            if forgotten:
                note(f"the context is full, so the oldest {'turn goes' if forgotten == 1 else f'{forgotten} turns go'}")
            if self._is_markdown and is_screen(sys.stdout):
                from bitlane.cli.chat.screen import show

                show(reply)
            else:
                _print(reply)
            self._conversation.keep(reply)
        if self._conversation.is_crowded:
            note("/retry answers again without the earlier turns")
        note(_speeds(reply, self._bytes_a_token))

    def chat(self, first: str | None, history: str | None, *, multiline: bool, single_turn: bool) -> None:
        """Ctrl-C drops the turn in progress. The first, from the command line, is never a command."""
        read, keys = _reader(history, multiline)
        if first is not None:
            with _interruptible():
                self.answer(first)
        note("/help lists the commands.")
        with suppress(EOFError):
            while (text := read()).strip() != "/exit":
                try:
                    with _interruptible():
                        if command := _COMMAND.fullmatch(text.strip()):
                            self._obey(command[1] or command[2], command[4], keys)
                        elif text.strip():
                            self.answer(text)
                            if single_turn:
                                return
                except BitlaneError as error:
                    note(f"bitlane: {error}")

    def _obey(self, command: str, file: str | None, keys: dict[str, str]) -> None:
        match command, file:
            case "/retry", _:
                self.answer(None)
            case "/clear", _:
                self._conversation.clear()
                note("the chat is cleared")
            case "/help", _:
                note("\n".join(f"{name:12}{what}" for name, what in (COMMANDS | keys).items()))
            case "/save", str(name):
                note(f"saved {self._conversation.save(name)} messages")
            case "/load", str(name):
                note(f"loaded {self._conversation.load(name)} messages")
            case _:
                raise BitlaneError(f"{command} needs a file; type {command} chat.json")


@contextmanager
def _interruptible() -> Iterator[None]:
    """Ctrl-C ends the block. A second one, while that is cleared up, must not end the chat."""

    def interrupt(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)
        raise KeyboardInterrupt

    usual = signal.signal(signal.SIGINT, interrupt)
    try:
        yield
    except KeyboardInterrupt:
        note("interrupted")
    finally:
        signal.signal(signal.SIGINT, usual)


def _reader(history: str | None, multiline: bool) -> tuple[Callable[[], str], dict[str, str]]:
    """What reads a turn, and what its keys do."""
    if not (sys.stdin.isatty() and (sys.stdout.isatty() or sys.stderr.isatty())):
        return _next_line, {}
    from bitlane.cli.chat.editor import Editor

    editor = Editor([command.split()[0] for command in COMMANDS], history, multiline=multiline)
    return editor.read, editor.keys


def _next_line() -> str:
    if "\0" in (line := input("\n> ")):
        raise BitlaneError("standard input is not UTF-8 text, as it has a NUL; save it as UTF-8")
    return line


def _print(reply: Reply) -> None:
    try:
        for piece in reply:
            print(printable(piece) if sys.stdout.isatty() else piece, end="", flush=True)
    finally:
        print(flush=True)


def _speeds(reply: Reply, bytes_a_token: int) -> str:
    """Prompt tokens that were resumed from do not count, nor does the token that the prompt gave."""
    usage, (called, first, *_), ended = reply.usage, reply._request.times, reply._request.times[-1]
    read, written = usage.prompt_tokens - usage.cached_tokens, usage.completion_tokens
    rate = max(0, written - 1) / (ended - first or 1)
    traffic = f"{rate * bytes_a_token / 1e9:.1f} GB/s"
    drafts = f"{usage.accepted} of {usage.drafted} drafted tokens accepted, {usage.tokens_a_round:.2f} tokens a round"
    return (
        f"prompt: {read} tokens, {read / (first - called):.1f} tokens/s; "
        f"generation: {written} tokens, {rate:.1f} tokens/s, {drafts if usage.rounds else traffic}"
    )
