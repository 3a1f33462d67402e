"""Running a model's Jinja template, which is a stranger's program.

Jinja's sandbox keeps it from Python's objects, but one filter or operator can still take gigabytes or hours. Only the
system can bound all of those, so templates run in a process of their own.
"""

import json
import os
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from bitlane.errors import BitlaneError

_PIPE_BYTES = 2**16
_REMEDY = "give --chat-template-file, or a plain prompt (-no-cnv, generate), or get a newer file"


class TemplateRefusal(BitlaneError):
    """The template raised an error for these variables. It may take others."""


class Sandbox:
    """Threads take turns. The process starts and ends with this object."""

    def __init__(self) -> None:
        self._owner, self._lock = os.getpid(), threading.Lock()
        self._idle: _Worker | None = _Worker()

    def render(self, source: str, variables: Mapping[str, Any]) -> str:
        if self._owner != os.getpid():  # after a fork, the process and the lock are the parent's
            self._owner, self._lock, self._idle = os.getpid(), threading.Lock(), None
        request = json.dumps([source, variables]).encode() + b"\n"
        with self._lock:
            # A worker that is interrupted still owes an answer, so it comes back only once it has given that.
            worker, self._idle = self._idle if self._idle and self._idle.is_alive else _Worker(), None
            outcome, text = worker.ask(request)
            self._idle = worker
        match outcome:
            case "refused":
                raise TemplateRefusal(
                    f"the model's chat template refuses these messages: {text!r}; change them to suit"
                )
            case "failed":
                raise TemplateRefusal(f"the model's chat template fails: {text!r}; {_REMEDY}")
            case "too large":
                raise BitlaneError(f"the model's chat template takes too much memory; {_REMEDY}")
        return text


class _Worker:
    def __init__(self) -> None:
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-S", "-P", Path(__file__).with_name("sandbox_worker.py")],
                bufsize=0,
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(str(path) for path in sys.path if path)},
                start_new_session=True,  # Ctrl-C is for us alone
            )
        except OSError as error:
            raise BitlaneError(
                f"cannot start {sys.executable} to run the chat template: {error.strerror}; give a plain prompt"
            ) from error
        weakref.finalize(self, _end, self._process)

    @property
    def is_alive(self) -> bool:
        return self._process.poll() is None

    def ask(self, request: bytes) -> tuple[str, str]:
        assert self._process.stdin
        assert self._process.stdout
        # The pipes have no buffers, whose contents and locks a fork would copy.
        unsent, answer = memoryview(request), bytearray()
        with suppress(BrokenPipeError):
            while unsent:
                unsent = unsent[self._process.stdin.write(unsent) :]
        while not answer.endswith(b"\n") and (part := self._process.stdout.read(_PIPE_BYTES)):
            answer += part
        if not answer.endswith(b"\n"):
            status = self._process.wait()
            cause = "takes too long" if status == -signal.SIGPROF else f"ended its process with status {status}"
            raise BitlaneError(f"the model's chat template {cause}; {_REMEDY}")
        outcome, text = json.loads(answer)
        return outcome, text


def _end(process: subprocess.Popen[bytes]) -> None:
    """In a forked child, where the process is another's, Popen takes it for ended and sends no signal."""
    process.kill()
    process.wait()
    for pipe in filter(None, (process.stdin, process.stdout)):
        pipe.close()
