"""Makes HTTP calls to servers on loopback, and builds raw requests for sockets."""

import json
import socket
import urllib.request
from typing import Any

from harness.ports import port_of

TIMEOUT_SECONDS = 60
# The empty chunk that ends a body in HTTP's chunked encoding.
LAST_CHUNK = b"0\r\n\r\n"
REQUEST_CHUNK_BYTES = 2**14

# This opener ignores any proxy that the machine's environment names.
_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def call_text(url: str, body: object = None, key: str = "") -> str:
    """GETs the URL, or POSTs `body` to it as JSON, and returns the answer's body.

    `key` is sent as a bearer token. An error status raises HTTPError, an OSError.
    """
    headers = {"content-type": "application/json"}
    if key:
        headers["authorization"] = f"Bearer {key}"
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(url, data, headers)
    with _opener.open(request, timeout=TIMEOUT_SECONDS) as reply:
        return str(reply.read().decode())


def call(url: str, body: object = None, key: str = "") -> Any:
    """Calls the URL as `call_text` does, and returns the answer parsed as JSON."""
    return json.loads(call_text(url, body, key))


def metrics(base_url: str) -> dict[str, float]:
    """Returns a server's Prometheus metrics by series, such as `name{label="x"}`."""
    values = {}
    for line in call_text(f"{base_url}/metrics").splitlines():
        if line and not line.startswith("#"):
            series, value = line.rsplit(" ", 1)
            values[series] = float(value)
    return values


def metric(base_url: str, series: str) -> float:
    """Returns the value of one series, which has to exist."""
    return metrics(base_url)[series]


def connect(address: str, *options: tuple[int, int, int]) -> socket.socket:
    """Connects to the address's port on 127.0.0.1. `options` go to setsockopt."""
    connection = socket.socket()
    try:
        for option in options:
            connection.setsockopt(*option)
        connection.settimeout(TIMEOUT_SECONDS)
        connection.connect(("127.0.0.1", port_of(address)))
    except OSError:
        connection.close()
        raise
    return connection


def chunk(data: bytes) -> bytes:
    """Returns `data` framed as one chunk of HTTP's chunked encoding."""
    return b"%x\r\n%s\r\n" % (len(data), data)


def raw_post(path: str, body: bytes, key: str = "", chunked: bool = False) -> bytes:
    """Returns the bytes of a whole POST request, with `key` as its bearer token."""
    head = f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\n"
    if key:
        head += f"authorization: Bearer {key}\r\n"
    if not chunked:
        return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body
    pieces = [f"{head}transfer-encoding: chunked\r\n\r\n".encode()]
    for start in range(0, len(body), REQUEST_CHUNK_BYTES):
        pieces.append(chunk(body[start : start + REQUEST_CHUNK_BYTES]))
    pieces.append(LAST_CHUNK)
    return b"".join(pieces)
