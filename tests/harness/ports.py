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

# Browsers refuse to call some ports, of which the highest is 10080.
FIRST_PORT = 10081
_EPHEMERAL_RANGE = Path("/proc/sys/net/ipv4/ip_local_port_range").read_text()
_FIRST_EPHEMERAL_PORT = int(_EPHEMERAL_RANGE.split()[0])

# A port looks free while its server is down, so pytest-xdist's processes must never try
# the same one. Of four processes, the one named gw1 gets 10082, 10086 and so on.
_XDIST_INDEX = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0").removeprefix("gw"))
_XDIST_COUNT = int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", "1"))
PORTS = range(FIRST_PORT + _XDIST_INDEX, _FIRST_EPHEMERAL_PORT, _XDIST_COUNT)

# Scripts with neighbouring process ids start this many ports apart, so that they
# rarely try the same port at the same time.
PORTS_PER_PROCESS_ID = 50
_candidates = itertools.count(os.getpid() * PORTS_PER_PROCESS_ID)


def free_port() -> int:
    """Returns the next port in turn that nothing listens on."""
    for _ in PORTS:
        port = PORTS[next(_candidates) % len(PORTS)]
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free below net.ipv4.ip_local_port_range; raise its start")


def free_address() -> str:
    """Returns `127.0.0.1:PORT` with a free port."""
    return f"127.0.0.1:{free_port()}"


def port_of(address: str) -> int:
    """Returns the port of `HOST:PORT`, or of a URL that has no path."""
    return int(address.rstrip("/").rsplit(":", 1)[1])
