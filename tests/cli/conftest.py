import io
import logging
import sys
from typing import NamedTuple

import pytest

from bitlane.cli import main


class Ran(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def bitlane(capsys, monkeypatch):
    """Runs the command line in this process."""

    def run(*arguments, stdin=b""):
        monkeypatch.setattr(sys, "argv", ["bitlane", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(stdin), "utf-8"))
        monkeypatch.setattr(logging.getLogger("bitlane"), "handlers", [])
        with pytest.raises(SystemExit) as exited:
            main()
        out, err = capsys.readouterr()
        code = exited.value.code
        return Ran(1, out, f"{err}{code}\n") if isinstance(code, str) else Ran(code or 0, out, err)

    return run
