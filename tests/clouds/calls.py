"""A small HTTP server on loopback, which hands each call to a function."""

import contextlib
import json
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any
from urllib.parse import parse_qsl, urlsplit


@dataclass
class Reply:
    """`body` is sent as it is if it is bytes, and otherwise as JSON."""

    status: int
    body: Any = b""
    content_type: str = "application/json"
    headers: dict[str, str] = field(default_factory=dict)
    # Such a reply has no length, and lasts until the caller hangs up.
    stays_open: bool = False


@dataclass
class Call:
    method: str
    # The path together with its query.
    target: str
    # The names are in lower case.
    headers: dict[str, str]
    body: bytes
    time: float = field(default_factory=time.monotonic)
    # What the call asks for, such as "create", once it has been recognised.
    action: str = ""
    # This stays None if the connection was closed without a reply.
    reply: Reply | None = None

    @property
    def path(self) -> str:
        return urlsplit(self.target).path

    @property
    def query(self) -> dict[str, str]:
        return dict(parse_qsl(urlsplit(self.target).query, keep_blank_values=True))

    @property
    def key(self) -> str | None:
        scheme, _, key = self.headers.get("authorization", "").partition(" ")
        return key if scheme == "Bearer" else None

    def json(self) -> Any:
        """Returns the parsed body, or raises ValueError."""
        if not self.headers.get("content-type", "").startswith("application/json"):
            raise ValueError("the body is not declared to be JSON")
        return json.loads(self.body)


@contextlib.contextmanager
def serving(answer: Callable[[Call], Reply | None], port: int = 0) -> Iterator[str]:
    """Yields the server's URL. An answer of None closes the caller's connection."""

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def handle(self) -> None:
            # Tests kill callers at any moment.
            with contextlib.suppress(ConnectionError):
                super().handle()

        def respond(self) -> None:
            length = int(self.headers.get("content-length", 0))
            headers = {name.lower(): value for name, value in self.headers.items()}
            call = Call(self.command, self.path, headers, self.rfile.read(length))
            if len(call.body) == length:
                call.reply = answer(call)
            if call.reply:
                self.send(call.reply)
            else:
                self.close_connection = True

        def send(self, reply: Reply) -> None:
            body = reply.body
            if not isinstance(body, bytes):
                body = json.dumps(body).encode()
            self.send_response(reply.status)
            for name, value in reply.headers.items():
                self.send_header(name, value)
            if reply.status != 204:
                self.send_header("Content-Type", reply.content_type)
                if not reply.stays_open:
                    self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)
            if reply.stays_open:
                self.rfile.read()

        def log_message(self, *_: Any) -> None:
            pass

        do_GET = do_POST = do_PUT = do_PATCH = do_DELETE = respond

    with ThreadingHTTPServer(("127.0.0.1", port), Handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.1], daemon=True).start()
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()
