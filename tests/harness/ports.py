"""Hands out loopback ports that stay free until their server binds them.

A port found by binding port 0 is ephemeral: once it is closed, the kernel may give it
to any other socket, before the server has started or while the server is down. The
ports here lie below the ephemeral range, which the kernel never hands out by itself.
"""

import contextlib
import itertools
import os
import socket
from pathlib import Path

FIRST_PORT = 1025
_EPHEMERAL_RANGE = Path("/proc/sys/net/ipv4/ip_local_port_range").read_text()
PORT_COUNT = int(_EPHEMERAL_RANGE.split()[0]) - FIRST_PORT

# Scripts with neighbouring process ids start this many ports apart, so that they
# rarely try the same port at the same time.
PORTS_PER_PROCESS_ID = 50
_candidates = itertools.count(os.getpid() * PORTS_PER_PROCESS_ID)


def free_port() -> int:
    """Returns the next port in turn that nothing listens on."""
    for _ in range(PORT_COUNT):
        port = FIRST_PORT + next(_candidates) % PORT_COUNT
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free below net.ipv4.ip_local_port_range; raise its start")


def free_address() -> str:
    """Returns `127.0.0.1:PORT` with a free port."""
    return f"127.0.0.1:{free_port()}"


def port_of(address: str) -> int:
    """Returns the port of `HOST:PORT`, or of a URL that has no path."""
    return int(address.rstrip("/").rsplit(":", 1)[1])
