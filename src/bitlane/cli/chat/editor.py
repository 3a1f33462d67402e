"""Reading a turn from a terminal."""

import os

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import DummyCompleter, NestedCompleter, PathCompleter
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output
from prompt_toolkit.shortcuts import CompleteStyle

from bitlane.cli.output import note
from bitlane.errors import BitlaneError
from bitlane.files.gguf_file import local_path


class Editor:
    def __init__(self, commands: list[str], history: str | None, *, multiline: bool) -> None:
        enter, other = ("start a line", "send") if multiline else ("send", "start a line")
        self.keys = {"Enter": enter, "Alt-Enter": f"{other}; so does \\", "Ctrl-C": "clear, or stop a reply"}
        files = PathCompleter(expanduser=True)
        self._session = PromptSession[str](
            [("bold", "> ")],
            multiline=True,
            prompt_continuation="  ",
            key_bindings=_bindings(multiline),
            history=_history(history),
            completer=NestedCompleter({c: files if c in ("/save", "/load") else DummyCompleter() for c in commands}),
            complete_style=CompleteStyle.READLINE_LIKE,
            enable_suspend=True,
            output=create_output(always_prefer_tty=True),
        )

    def read(self) -> str:
        """Ctrl-C gives an empty turn, and Ctrl-D raises EOFError."""
        try:
            note("")
            return self._session.prompt()
        except KeyboardInterrupt:
            if not self._session.default_buffer.text:
                note("/exit or Ctrl-D leaves.")
            return ""


def _bindings(multiline: bool) -> KeyBindings:
    """Alt, or a backslash at the end, makes Enter do the other of its two things. A paste presses no keys."""
    bindings = KeyBindings()

    @bindings.add("enter")
    @bindings.add("escape", "enter")
    def enter(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        typed_backslash = [press.data for press in event.previous_key_sequence] == ["\\"]
        if typed_backslash:
            buffer.delete_before_cursor()
        is_command = buffer.text.startswith("/") and "\n" not in buffer.text
        if (typed_backslash or len(event.key_sequence) > 1) == (multiline and not is_command):
            buffer.validate_and_handle()
        else:
            buffer.newline(copy_margin=False)

    return bindings


def _history(name: str | None) -> History:
    if name is None:
        return InMemoryHistory()
    path = local_path(name)
    try:
        os.close(os.open(path, os.O_WRONLY | os.O_CREAT, 0o600))  # for its owner's eyes alone
    except OSError as error:
        raise BitlaneError(f"cannot write {name}: {error.strerror}; give --history another path") from error
    return FileHistory(path)
