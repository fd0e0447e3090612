"""The ways in which one API key behaves badly, for isolation.py.

Each way is a number of callers that repeat one action, with a pause in between. So its
load is bounded, even if usher refuses everything at once.
"""

import contextlib
import functools
import json
import random
import secrets
import socket
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

from harness.client import connect, raw_post
from harness.gateway import ENDPOINT, secret_of
from harness.paced_engine import POISON, TOKEN_SECONDS

KEY_NAME = "bad"
SECRET = secret_of(KEY_NAME)
CHAT = "/v1/chat/completions"
OUTPUT_TOKENS = 20
# The gateway's `limits.connections`, and twice as many idle callers.
MAX_CONNECTIONS = 200
IDLE_CALLERS = 2 * MAX_CONNECTIONS
# Hoarded tickets are spent together this often. That is longer than `ticket_hold`.
HOARD_SECONDS = 7
# With these options, the kernel holds little of a stream that is not being read.
SMALL_BUFFERS = [
    (socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460),
    (socket.SOL_SOCKET, socket.SO_RCVBUF, 4096),
]


def chat_body(prompt: str = "Say something.", **fields: object) -> bytes:
    messages = [{"role": "user", "content": prompt}]
    body = {"model": ENDPOINT, "messages": messages, "max_tokens": OUTPUT_TOKENS}
    return json.dumps(body | fields).encode()


def post(body: bytes, path: str = CHAT, key: str = SECRET, header: str = "") -> bytes:
    """Returns a whole request, after whose answer the server closes the connection."""
    lines = "".join(f"{line}\r\n" for line in ["connection: close", header] if line)
    return raw_post(path, body, key).replace(b"\r\n", f"\r\n{lines}".encode(), 1)


class BadKey:
    """Runs one way's callers against a gateway, for the length of a `with` block."""

    def __init__(self, address: str, way: "Way") -> None:
        self.address = address
        self.way = way
        self.stopped = threading.Event()
        self.sockets: set[socket.socket] = set()
        # The number of connections opened, and of answers by their status.
        self.counts: Counter[str] = Counter()
        self.callers = [
            threading.Thread(target=self.repeat) for _ in range(way.callers)
        ]
        # An error in this script, which would make a way look harmless.
        self.error: Exception | None = None

    def __enter__(self) -> "BadKey":
        for caller in self.callers:
            caller.start()
        return self

    def __exit__(self, *_: object) -> None:
        self.stopped.set()
        for caller in self.callers:
            while caller.is_alive():
                for connection in self.sockets.copy():
                    with contextlib.suppress(OSError):
                        connection.shutdown(socket.SHUT_RDWR)
                caller.join(0.1)
        if self.error:
            raise self.error

    def repeat(self) -> None:
        while not self.stopped.wait(self.way.pause * random.uniform(0.5, 1.5)):
            try:
                self.way.action(self)
            except OSError:
                pass
            except Exception as error:
                self.error = error

    @contextlib.contextmanager
    def open(
        self, data: bytes, *options: tuple[int, int, int], address: str = ""
    ) -> Iterator[socket.socket]:
        """Sends `data` on a new connection, by default to the gateway."""
        with connect(address or self.address, *options) as connection:
            self.sockets.add(connection)
            self.counts["connections"] += 1
            try:
                connection.sendall(data)
                yield connection
            finally:
                self.sockets.discard(connection)

    def read_status(self, connection: socket.socket) -> bytes:
        """Counts the status of an answer, and returns the answer's first bytes."""
        if start := connection.recv(1024):
            self.counts[start[9:12].decode()] += 1
        return start

    def send(self, data: bytes, address: str = "") -> bytes:
        """Sends bytes, and returns all that arrives until the connection is closed."""
        with self.open(data, address=address) as connection:
            return self.read_status(connection) + connection.makefile("rb").read()

    def ticket(self, **fields: object) -> Any:
        body = json.dumps({"endpoint": ENDPOINT, **fields}).encode()
        head, _, answer = self.send(post(body, "/route/")).partition(b"\r\n\r\n")
        if not head.startswith(b"HTTP/1.1 200") or self.stopped.is_set():
            raise ConnectionRefusedError
        return json.loads(answer)

    def spend(self, ticket: Any, body: bytes) -> None:
        url = urlsplit(ticket["url"])
        path = url.path.rstrip("/") + CHAT
        # The URL of the gateway's relay repeats the `host` header, which has no port.
        address = url.netloc if url.port else self.address
        self.send(post(body, path, ticket["signature"]), address)


Action = Callable[[BadKey], object]


@dataclass(frozen=True)
class Way:
    callers: int
    # The mean seconds that a caller waits before each action.
    pause: float
    action: Action


def sends(make_request: Callable[[], bytes]) -> Action:
    """Returns an action that always sends the same request, made on first use."""
    once = functools.cache(make_request)
    return lambda key: key.send(once())


def chats(prompt: str = "Say something.", **fields: object) -> Action:
    return sends(lambda: post(chat_body(prompt, **fields)))


def read_slowly(key: BadKey) -> None:
    with key.open(
        post(chat_body(stream=True, logprobs=True)), *SMALL_BUFFERS
    ) as stream:
        key.read_status(stream)
        while not key.stopped.wait(0.2) and stream.recv(2048):
            pass


def never_read(key: BadKey) -> None:
    with key.open(
        post(chat_body(stream=True, logprobs=True)), *SMALL_BUFFERS
    ) as stream:
        key.read_status(stream)
        key.stopped.wait()


def hang_up_early(key: BadKey) -> None:
    with key.open(post(chat_body(stream=random.random() < 0.5))):
        key.stopped.wait(random.uniform(0, OUTPUT_TOKENS * TOKEN_SECONDS))


def hoard_ticket(key: BadKey) -> None:
    ticket = key.ticket(cost=OUTPUT_TOKENS)
    if not key.stopped.wait(HOARD_SECONDS - time.monotonic() % HOARD_SECONDS):
        key.spend(ticket, chat_body())


def send_malformed(key: BadKey) -> None:
    requests = [
        post(b'{"model": "llm", "messages": ['),
        post(chat_body(messages=7)),
        post(chat_body(max_tokens="many")),
        post(chat_body(model=secrets.token_hex(8))),
        post(b"[" * 10_000),
        post(b"not gzip", header="content-encoding: gzip"),
        b"\x00\xff not HTTP\r\n\r\n",
    ]
    key.send(random.choice(requests))


def idle(authorization: str) -> Action:
    """Returns an action that makes one cheap call, and keeps its connection."""
    request = f"GET /v1/models HTTP/1.1\r\nhost: usher\r\n{authorization}\r\n"
    return sends(request.encode)


def stalled_upload() -> bytes:
    return post(b" " * (32 << 20))[: -(3 << 20)]


WAYS = {
    "a flood": Way(150, 0.5, chats()),
    "a flood of tickets": Way(
        100, 0.5, lambda key: key.spend(key.ticket(cost=OUTPUT_TOKENS), chat_body())
    ),
    "huge max_tokens": Way(32, 0.2, chats(max_tokens=30_000, stream=True)),
    "n = 8": Way(32, 0.2, chats(n=8, stream=True)),
    "requests that fail on every engine": Way(16, 0.2, chats(POISON)),
    "stalled uploads": Way(12, 2, sends(stalled_upload)),
    "huge bodies": Way(8, 4, sends(lambda: post(chat_body("word " * 6_000_000)))),
    "prose behind base64": Way(
        32, 0.2, chats("data:image/png;base64," + "word " * 24_000)
    ),
    "slow readers": Way(32, 0.2, read_slowly),
    "readers that never read": Way(32, 0.2, never_read),
    "early hang-ups": Way(64, 0.1, hang_up_early),
    "unused tickets": Way(32, 0.2, lambda key: key.ticket(cost=OUTPUT_TOKENS)),
    "hoarded tickets": Way(100, 1, hoard_ticket),
    "inflated cost": Way(
        32, 0.2, lambda key: key.spend(key.ticket(cost=10**9), chat_body())
    ),
    "understated cost": Way(
        32, 0.2, lambda key: key.spend(key.ticket(cost=1), chat_body(max_tokens=200))
    ),
    "silent connections": Way(IDLE_CALLERS, 2, sends(bytes)),
    "idle connections without a key": Way(IDLE_CALLERS, 2, idle("")),
    "idle connections with a key": Way(
        IDLE_CALLERS, 2, idle(f"authorization: Bearer {SECRET}\r\n")
    ),
    "unique prefixes": Way(
        32,
        0.2,
        lambda key: key.send(post(chat_body(secrets.token_hex(2000), max_tokens=1))),
    ),
    "malformed requests": Way(16, 0.1, send_malformed),
    "high priority": Way(
        64, 0.2, sends(lambda: post(chat_body(), header="x-usher-priority: 100"))
    ),
    "token-counting calls": Way(
        100, 1, sends(lambda: post(chat_body("word " * 2000), "/tokenize"))
    ),
}
