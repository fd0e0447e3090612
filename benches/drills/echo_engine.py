"""An OpenAI-style engine whose every token names its request: `echo_engine.py NAME PORT RECORD`.

It shares no code with usher, and adds a line to RECORD for each request that it begins.
"""

import contextlib
import json
import select
import sys
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

TOKEN_SECONDS = 0.02


class Engine(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, name: str, port: str, record: str) -> None:
        super().__init__(("127.0.0.1", int(port)), Handler)
        self.name, self.record = name, open(record, "ab", buffering=0)
        self.running: set[Handler] = set()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Engine

    def handle(self) -> None:
        with contextlib.suppress(OSError):
            super().handle()

    def log_message(self, format: str, *arguments: object) -> None:
        pass

    def do_GET(self) -> None:
        pages = {"/health": {"open": len(self.server.running)}, "/v1/models": {"data": [{"id": "echo"}]}}
        self.answer(200 if self.path in pages else 404, pages.get(self.path))

    def do_POST(self) -> None:
        length = int(self.headers["content-length"])
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionAbortedError
        request = json.loads(body)
        nonce = request["prompt"].split()[0]
        self.server.record.write(f"{nonce} {self.server.name}:{self.server.server_port}\n".encode())
        self.server.running.add(self)
        try:
            tokens = self.generate(nonce, request["max_tokens"])
            if request.get("stream"):
                self.stream(tokens, is_chunked=request["prompt"].split()[1:2] != ["unframed"])
            else:
                self.answer(200, {"choices": [{"text": "".join(tokens), "finish_reason": "length"}]})
        finally:
            self.server.running.discard(self)

    def generate(self, nonce: str, count: int) -> Iterator[str]:
        for index in range(count):
            # This also waits where time.sleep cannot, under libfaketime.
            if select.select([self.connection], [], [], TOKEN_SECONDS)[0]:
                raise ConnectionAbortedError
            yield f"{nonce}.{index} "

    def answer(self, status: int, document: object) -> None:
        body = json.dumps(document).encode()
        self.begin(status, "application/json", "content-length", str(len(body)))
        self.wfile.write(body)

    def stream(self, tokens: Iterator[str], is_chunked: bool) -> None:
        """Without chunks, HTTP cannot tell a cut from the end, so usher has to miss the end marker."""

        def write(text: str) -> None:
            self.wfile.write((f"{len(text):x}\r\n{text}\r\n" if is_chunked else text).encode())

        self.begin(
            200, "text/event-stream", *(("transfer-encoding", "chunked") if is_chunked else ("connection", "close"))
        )
        held = ""
        for index, token in enumerate(tokens):
            text = held + f"data: {json.dumps({'choices': [{'text': token}]})}\n\n"
            # Every other write stops inside an event, so that cuts land there too.
            end = len(text) - index % 2 * 15
            write(text[:end])
            held = text[end:]
        write(held + 'data: {"choices": [{"text": "", "finish_reason": "length"}]}\n\ndata: [DONE]\n\n')
        write("")

    def begin(self, status: int, kind: str, framing: str, value: str) -> None:
        self.send_response(status)
        self.send_header("content-type", kind)
        self.send_header(framing, value)
        self.end_headers()


if __name__ == "__main__":
    Engine(*sys.argv[1:]).serve_forever()
