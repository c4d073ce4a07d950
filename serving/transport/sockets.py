"""Listening sockets."""

import socket

_BACKLOG = 2048


def listen(address: tuple[str, int] | str) -> socket.socket:
    """On a host and port, or on a Unix socket's path."""
    family = socket.AF_UNIX if isinstance(address, str) else socket.AF_INET6 if ":" in address[0] else socket.AF_INET
    return socket.create_server(address, family=family, backlog=_BACKLOG)
