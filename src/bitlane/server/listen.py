"""The socket, uvicorn, and the end of the process's service."""

import logging
import resource
import signal
import socket

import uvicorn

from bitlane.engine import Model
from bitlane.errors import BitlaneError
from bitlane.server.app import make_app
from bitlane.server.service import Service, favour_the_engine
from bitlane.server.settings import ServerSettings

log = logging.getLogger("bitlane.server")

# Longer than clients keep an idle connection, so that none sends a request into one that is closing.
KEEP_ALIVE_SECONDS = 75


def bind(host: str, port: int) -> socket.socket:
    """Before the model loads, so that a port in use is told at once. Connections are refused until `serve`."""
    try:
        addresses = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, kind, protocol, _, address = min(addresses, key=lambda found: found[0])  # IPv4 first
        listener = socket.socket(family, kind, protocol)
        listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        listener.bind(address)
    except (OSError, UnicodeError) as error:
        raise BitlaneError(f"cannot listen on {host!r} port {port}: {error}; give another --host or --port") from error
    return listener


def serve(model: Model, settings: ServerSettings, listener: socket.socket) -> None:
    """Until SIGTERM or Ctrl-C, and then until the running replies finish or their time is up."""
    config = uvicorn.Config(
        make_app(Service(model, settings)),
        http="h11",  # which bounds the headers
        loop="asyncio",
        ws="none",
        lifespan="off",
        log_config=None,
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=KEEP_ALIVE_SECONDS,
        timeout_graceful_shutdown=settings.shutdown_timeout,
    )
    server = uvicorn.Server(config)
    # uvicorn has its own handler while it runs, and then raises the signal again. That must not kill a clean exit.
    signal.signal(signal.SIGTERM, lambda *_: setattr(server, "should_exit", True))
    favour_the_engine()
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]  # at the usual 1,024, a full queue could not say so
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    listener.listen(config.backlog)
    host, port = listener.getsockname()[:2]
    log.info("%r is listening on http://%s:%d", model, f"[{host}]" if ":" in host else host, port)
    server.run([listener])
