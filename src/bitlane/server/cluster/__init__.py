"""Replicas on Ray Serve, which places, restarts and scales them. This is the only package that imports Ray.

Ray's proxy hands each request to a gateway. That guards it, reads it to learn its conversation, and relays it to a
replica, which runs the same routes as one machine does.
"""

from bitlane.server.cluster.deploy import Replicas, build, serve_on

__all__ = ["Replicas", "build", "serve_on"]
