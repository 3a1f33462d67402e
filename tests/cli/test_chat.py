"""The chat as a user meets it, in a pseudo-terminal."""

import io
import json
import os
import select
import signal
import stat
import subprocess
import sys
import termios

import pyte
import pytest
from rich.console import Console

import bitlane as bl
from bitlane.cli.chat.screen import Page
from bitlane.engine import Reply

PATIENCE_SECONDS = 120
CTRL_C, CTRL_D, UP, ALT_ENTER = "\x03", "\x04", "\x1b[A", "\x1b\r"
TEMPLATE = "{% for m in messages %}{{ m.role[0] }}:{{ m.content }};{% endfor %}"


@pytest.fixture
def says_z(data, tmp_path):
    """The flags for a model that only ever says z."""
    (tmp_path / "template").write_text(TEMPLATE)
    z = bl.read_gguf(data / "llama.gguf").metadata["tokenizer.ggml.tokens"].index("z")
    return (
        "-m",
        data / "llama.gguf",
        "-dev",
        "none",
        "-t",
        1,
        "--chat-template-file",
        tmp_path / "template",
        "-l",
        f"{z}+99",
    )


class Terminal:
    def __init__(self, arguments, folder):
        self._port, device = os.openpty()
        termios.tcsetwinsize(device, (80, 80))
        self._screen = pyte.Screen(80, 80)
        self._screen.write_process_input = self.type  # it answers where the cursor is
        self._stream, self._read = pyte.ByteStream(self._screen), 0
        own_terminal = "import fcntl, termios, signal; fcntl.ioctl(0, termios.TIOCSCTTY, 0)"
        script = f"{own_terminal}; signal.signal(2, signal.default_int_handler); import bitlane.__main__"
        self.process = subprocess.Popen(
            [sys.executable, "-c", script, "run", *map(str, arguments)],
            **dict.fromkeys(("stdin", "stdout", "stderr"), device),
            cwd=folder,
            env={"PATH": os.environ["PATH"], "TERM": "xterm", "HOME": str(folder), "LANG": "C.UTF-8"},
            start_new_session=True,
        )
        os.close(device)

    def type(self, keys):
        os.write(self._port, keys.encode())

    def wait_for(self, text, then_prompt=True):
        """Returns what has appeared since the last time."""
        while True:
            lines = [line.rstrip() for line in self._screen.display[self._read : self._screen.cursor.y + 1]]
            if text in "\n".join(lines) and (lines[-1] == ">" or not then_prompt):
                self._read = self._screen.cursor.y if then_prompt else self._read
                return "\n".join(lines)
            assert select.select([self._port], [], [], PATIENCE_SECONDS)[0], lines
            self._stream.feed(os.read(self._port, 1 << 16))

    def send(self, keys, until="tokens/s"):
        self.type(f"{keys}\r")
        return self.wait_for(until)

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self._port)


@pytest.fixture
def chat(says_z, tmp_path):
    terminals = []

    def start(*arguments):
        terminals.append(Terminal([*says_z, *arguments], tmp_path))
        terminals[-1].wait_for("/help")
        return terminals[-1]

    yield start
    for terminal in terminals:
        terminal.close()


def contents(path):
    return [message["content"] for message in json.loads(path.read_text())]


def test_editing_saving_and_a_full_context(chat, tmp_path):
    terminal = chat("-n", 3, "-c", 128, "-sys", "S")
    assert "\nzzz\n" in terminal.send("\x1b[200~one\r\n\r\n  two\\\x1b[201~")
    terminal.type(f"half a line{CTRL_C}")
    assert "tokens/s" not in terminal.wait_for("half a line")
    terminal.send(f"a{ALT_ENTER}b\\\rc")
    terminal.send(UP)
    terminal.send("/retry")
    terminal.send("/save my chat.json", "saved 7 messages")
    said = ["S", "one\n\n  two\\", "zzz", "a\nb\nc", "zzz", "a\nb\nc", "zzz"]
    assert contents(tmp_path / "my chat.json") == said

    assert "turns go" in terminal.send("0" * 50) and "turn" not in terminal.send("next")
    assert "the context 128" in terminal.send("0" * 200, "bitlane: ")
    terminal.send("/save all.json", "saved 11 messages")
    assert "exists" in terminal.send("/save template", "bitlane: ")

    terminal.send("/clear", "cleared")
    terminal.send("/load 'my chat.json'", "loaded 7 messages")
    terminal.send("/no_think")
    terminal.send("/save my chat.json", "saved 9 messages")
    assert contents(tmp_path / "my chat.json") == [*said, "/no_think", "zzz"]
    terminal.type(CTRL_D)
    assert terminal.process.wait(PATIENCE_SECONDS) == 0
    assert {path.name for path in tmp_path.iterdir()} == {"template", "my chat.json", "all.json"}


def test_ctrl_c_in_a_reply_drops_only_the_turn(chat, tmp_path):
    terminal = chat("-c", 32768, "--history", "history")
    for keys in ("Hello", "/retry"):
        terminal.type(f"{keys}\r")
        terminal.wait_for("zzz", then_prompt=False)
        terminal.type(CTRL_C)
        terminal.wait_for("interrupted")
    terminal.send("/save chat.json", "saved 0 messages")
    terminal.type("/exit\r")
    assert terminal.process.wait(PATIENCE_SECONDS) == 0
    history = tmp_path / "history"
    assert "Hello" in history.read_text() and stat.S_IMODE(history.stat().st_mode) == 0o600


@pytest.mark.parametrize(
    ("saved", "outcome"),
    [
        ('[{"role": "user",\r\n"content": "é"}]'.encode("utf-8-sig"), "loaded 1 messages\nprompt: "),
        (b"[]", "nothing to retry"),
        (b'[{"role": "user"', "is not JSON"),
        (b'{"messages": []}', "must be a non-empty list"),
        (b'[{"role": "robot", "content": ""}]', "the role 'robot'"),
    ],
)
def test_chats_that_others_saved(bitlane, says_z, tmp_path, saved, outcome):
    (tmp_path / "chat").write_bytes(saved)
    ran = bitlane("run", *says_z, "-i", "-n", 2, stdin=f"/load {tmp_path}/chat\n/retry\n".encode())
    assert ran.status == 0 and outcome in ran.err


def test_a_second_ctrl_c_does_not_end_the_chat(bitlane, says_z, monkeypatch):
    def pressing_twice(reply):
        try:
            signal.raise_signal(signal.SIGINT)
        finally:
            signal.raise_signal(signal.SIGINT)
            print("cleared up")

    monkeypatch.setattr(Reply, "__iter__", pressing_twice)
    ran = bitlane("run", *says_z, "-i", "-p", "Hi", stdin=b"Hello\n")
    assert (ran.status, ran.err.count("interrupted"), ran.out.count("cleared up")) == (0, 2, 2)


def test_a_loaded_system_message_stays_with_its_chat(bitlane, says_z, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "a").write_text('[{"role": "system", "content": "A"}]')
    (tmp_path / "b").write_text('[{"role": "user", "content": "B"}]')
    (tmp_path / "b").chmod(0o640)
    bitlane("run", *says_z, "-i", "-sys", "S", stdin=b"/load a\n/load b\n/save b\n/load a\n/clear\n/save c\n")
    assert (contents(tmp_path / "b"), contents(tmp_path / "c")) == (["S", "B"], ["S"])
    assert [stat.S_IMODE((tmp_path / name).stat().st_mode) for name in "bc"] == [0o640, 0o600]


@pytest.mark.parametrize("flag", ["-f", "-sysf", "-jf", "--chat-template-file", "-i"])
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le"])
def test_utf_16_is_never_read_as_other_text(bitlane, says_z, tmp_path, flag, encoding):
    (tmp_path / "file").write_bytes(saved := "{}\n".encode(encoding))
    flags, piped = ([flag], saved) if flag == "-i" else ([flag, tmp_path / "file"], b"Hi")
    ran = bitlane("run", *says_z, "-n", 1, *flags, stdin=piped)
    assert ran.status == 1 and "save it as UTF-8" in ran.err and "z" not in ran.out


def test_a_reply_that_was_cut_gets_all_the_room_on_a_retry(bitlane, says_z, tmp_path):
    (tmp_path / "chat").write_text(json.dumps([{"role": role, "content": "0" * 15} for role in ("user", "assistant")]))
    ran = bitlane("run", *says_z, "-i", "-c", 64, stdin=f"/load {tmp_path}/chat\nHi\n/retry\n".encode())
    cut, whole = map(len, ran.out.replace(">", "").split())
    assert whole == cut + 2 * len("u:;" + "0" * 15)
    assert ran.err.count("/retry answers again") == ran.err.count("the oldest turn goes") == 1


REPLY = """# Title

Use **bold** with vector<int> in [a link](http://host/page), and a line so long that no narrow terminal holds it.
Second line\x1b[2J

1. first

2. second

```python
def f():

    return "an_unbroken_string_that_is_longer_than_forty_columns"
```

| name | an_unbroken_heading_that_is_longer_than_forty |
| - | - |
| 日本 | x |

<div>
The end."""


def screen_after(pieces, width, height):
    console = Console(file=io.StringIO(), force_terminal=True, width=width, height=height, color_system="standard")
    page, screen = Page(console), pyte.Screen(width, 100)
    for text, is_thought in pieces:
        page.add(text, is_thought=is_thought)
        page.draw()
    pyte.Stream(screen).feed((written := console.file.getvalue()).replace("\n", "\r\n"))
    return "\n".join(line.rstrip() for line in screen.display).strip(), written


@pytest.mark.parametrize("width", [40, 80])
def test_markdown_streams_to_what_it_is_whole(width):
    whole, written = screen_after([("Let me *see*.", True), (REPLY, False)], width, 24)
    pieces = [("Let me", True), (" *see*.", True), *((REPLY[at : at + 3], False) for at in range(0, len(REPLY), 3))]
    assert screen_after(pieces, width, 24)[0] == whole
    assert written.startswith("\x1b[2mLet me *see*.\x1b[0m\n\n") and "\x1b[1mbold\x1b[0m" in written
    assert "\ndef f():\n\n    return" in whole and "\nSecond line\\x1b[2J\n" in whole and "**" not in whole
    letters = "".join(whole.split())
    for text in ("vector<int>", "http://host/page", "longer_than_forty_columns", "than_forty", "日本", "<div>Theend."):
        assert text in letters


@pytest.mark.parametrize(
    "text",
    [
        "42.",
        "-",
        "1945. That year",
        "1. a\n3. b",
        "2*3*4, 2**3 + 4**2 and (a+b)*c*d",
        "__init__ or _x_",
        r"\(x\) \\ C:\_a &amp;",
        "12\n==",
        "| a | b |\n| - | - |\n| x|y | z |",
    ],
)
def test_what_only_looks_like_markup_is_shown_as_written(text):
    assert screen_after([(letter, False) for letter in text], 40, 24)[0] == text


def test_lists_and_tables_are_rendered():
    text = "- **a:** b\n  1. ***c***\n\n| d | e |\n| - | - |\n| f\\|g | |"
    lines = screen_after([(text, False)], 40, 24)[0].split("\n")
    assert lines[:2] == ["• a: b", "  1. c"] and "─" in lines[-2] and lines[-1] == "f|g"


def test_a_block_taller_than_the_screen_is_shown_once():
    lines = [f"line {number}" for number in range(20)]
    assert screen_after([(f"{line}\n", False) for line in ["```", *lines]], 40, 5)[0].split("\n") == lines
