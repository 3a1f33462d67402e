"""Starts a server on loopback, and streams completions from it."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection
from typing import Any, NamedTuple

BITLANE_SERVE = (sys.executable, "-m", "bitlane", "serve")
PATIENCE = 600  # seconds, for a model to load or a token to come


class Completion(NamedTuple):
    text: str
    usage: dict[str, Any]
    first_token_seconds: float


class Server(NamedTuple):
    port: int
    pid: int

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self.port}"

    def connect(self) -> closing[HTTPConnection]:
        return closing(HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE))

    def complete(self, request: dict[str, Any]) -> Completion:
        body = json.dumps(request | {"stream": True, "stream_options": {"include_usage": True}})
        text, usage, first, started = "", {}, 0.0, time.perf_counter()
        with self.connect() as connection:
            connection.request("POST", "/v1/completions", body, {"Content-Type": "application/json"})
            response = connection.getresponse()
            for line in response:
                if response.status != 200 or line.startswith((b"error", b'data: {"error"')):
                    raise RuntimeError(f"the server answered {response.status}: {line!r}")
                if line.startswith(b"data: {"):
                    first, event = first or time.perf_counter() - started, json.loads(line[6:])
                    text += "".join(choice["text"] for choice in event["choices"])
                    usage = event.get("usage") or usage
        return Completion(text, usage, first)

    def is_healthy(self) -> bool:
        with suppress(OSError), self.connect() as connection:
            connection.request("GET", "/health")
            return connection.getresponse().status == 200
        return False


@contextmanager
def running(*command: object) -> Iterator[Server]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    arguments = [*map(str, command), "--host", "127.0.0.1", "--port", str(port)]
    with tempfile.TemporaryFile("w+") as log, subprocess.Popen(arguments, stdout=log, stderr=log) as process:
        try:
            server, deadline = Server(port, process.pid), time.monotonic() + PATIENCE
            while not server.is_healthy():
                if process.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SystemExit(f"{' '.join(arguments)} did not start:\n{log.read()[-2000:]}")
                time.sleep(0.1)
            yield server
        finally:
            process.terminate()
