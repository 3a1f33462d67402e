"""One file a protocol: its request as a `Job`, and the replies as its events and its response."""
