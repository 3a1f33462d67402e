"""The HTTP server. It calls only the public `Model`."""

from bitlane.server.guards import is_loopback
from bitlane.server.keys import read_keys
from bitlane.server.listen import bind, serve
from bitlane.server.settings import ServerSettings

__all__ = ["ServerSettings", "bind", "is_loopback", "read_keys", "serve"]
