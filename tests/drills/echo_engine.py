"""An OpenAI-style engine whose every token names the request that it belongs to.

    echo_engine.py NAME PORT RECORD

The first word of a prompt is the request's nonce, which no other request has. If the
second word is "unframed", a stream is sent without chunked encoding. The tokens are
"NONCE.0 ", "NONCE.1 " and so on. The engine adds a line to the file RECORD for each
request that it begins. It shares no code with usher, so its record is independent
evidence.
"""

import contextlib
import json
import select
import sys
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN_SECONDS = 0.02
# Every other write of a stream stops this many bytes before the end of its event, so
# that a cut connection can also fall inside an event.
HELD_BACK_BYTES = 15
LAST_EVENTS = (
    'data: {"choices": [{"text": "", "finish_reason": "length"}]}\n\ndata: [DONE]\n\n'
)


class Engine(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, name: str, port: str, record: str) -> None:
        super().__init__(("127.0.0.1", int(port)), Handler)
        self.name = name
        self.record = open(record, "ab", buffering=0)
        # The handlers that are generating tokens.
        self.running: set[Handler] = set()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Engine

    def handle(self) -> None:
        # Broken connections are what the drills are about, and need no traceback.
        with contextlib.suppress(OSError):
            super().handle()

    def log_message(self, format: str, *arguments: object) -> None:
        pass

    def do_GET(self) -> None:
        if self.path == "/health":
            self.send_json(200, {"open": len(self.server.running)})
        elif self.path == "/v1/models":
            self.send_json(200, {"data": [{"id": "echo"}]})
        else:
            self.send_json(404, None)

    def do_POST(self) -> None:
        length = int(self.headers["content-length"])
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionAbortedError
        request = json.loads(body)
        nonce, *other_words = request["prompt"].split()
        engine = f"{self.server.name}:{self.server.server_port}"
        self.server.record.write(f"{nonce} {engine}\n".encode())
        self.server.running.add(self)
        try:
            tokens = self.generate(nonce, request["max_tokens"])
            if request.get("stream"):
                self.send_stream(tokens, is_chunked=other_words[:1] != ["unframed"])
            else:
                choice = {"text": "".join(tokens), "finish_reason": "length"}
                self.send_json(200, {"choices": [choice]})
        finally:
            self.server.running.discard(self)

    def generate(self, nonce: str, count: int) -> Iterator[str]:
        """Yields a token every TOKEN_SECONDS, and raises if the client hangs up."""
        for index in range(count):
            # `select` also does the waiting, since time.sleep fails under libfaketime.
            readable, _, _ = select.select([self.connection], [], [], TOKEN_SECONDS)
            if readable:
                raise ConnectionAbortedError
            yield f"{nonce}.{index} "

    def send_json(self, status: int, document: object) -> None:
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def send_stream(self, tokens: Iterator[str], is_chunked: bool) -> None:
        """Sends an event for each token.

        Without chunked encoding, HTTP cannot tell a cut from the end. usher then has to
        notice by itself that the end marker is missing.
        """

        def write(text: str) -> None:
            if is_chunked:
                text = f"{len(text):x}\r\n{text}\r\n"
            self.wfile.write(text.encode())

        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        if is_chunked:
            self.send_header("transfer-encoding", "chunked")
        else:
            self.send_header("connection", "close")
        self.end_headers()

        held_back = ""
        for index, token in enumerate(tokens):
            event = json.dumps({"choices": [{"text": token}]})
            text = f"{held_back}data: {event}\n\n"
            end = len(text) - HELD_BACK_BYTES if index % 2 else len(text)
            write(text[:end])
            held_back = text[end:]
        write(held_back + LAST_EVENTS)
        # An empty chunk ends a chunked body.
        write("")


if __name__ == "__main__":
    Engine(*sys.argv[1:]).serve_forever()
