"""An engine that passes for vLLM, and whose speed is set by a clock and not by the CPU.

    paced_engine.py PORT

A sequence is one choice of one request. It gets a token every TOKEN_SECONDS while the
engine runs at most SLOTS sequences, and beyond that they share the same total speed. A
prompt has a token for every four bytes, all of which are read before any output. There
is no prefix cache.

A prompt that has POISON gets 500, and one above CONTEXT_TOKENS gets 400. With
`logprobs`, each event of a stream is large, and the engine waits for a slow reader.
"""

import contextlib
import json
import select
import sys
import time
from collections.abc import Iterator
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

SLOTS = 4
TOKEN_SECONDS = 0.05
PROMPT_TOKEN_SECONDS = 0.0001
# A late token shortens the wait for the next by up to this much, so that the delays of
# a busy machine do not add up.
MAX_CATCH_UP_SECONDS = 0.1
CONTEXT_TOKENS = 32768
# The text of every output token.
TOKEN = "word "
POISON = "an image that no engine can decode"
LOGPROBS_BYTES = 2**16


class Engine(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, port: int) -> None:
        super().__init__(("127.0.0.1", port), Handler)
        # The number of sequences of each request that is waiting for its next token.
        self.sequences: dict[Handler, int] = {}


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
        model = {"id": "paced", "owned_by": "vllm", "max_model_len": CONTEXT_TOKENS}
        is_known = self.path in ("/health", "/v1/models")
        self.send_json(200 if is_known else 404, {"data": [model]})

    def do_POST(self) -> None:
        text = self.rfile.read(int(self.headers["content-length"]))
        try:
            body = json.loads(text)
            messages = body.get("messages") or [{"content": body["prompt"]}]
            prompt = " ".join(message["content"] for message in messages)
            length = len(prompt) // 4 + 1
            is_too_long = length + body.get("max_tokens", 0) > CONTEXT_TOKENS
        except (ValueError, LookupError, TypeError):
            self.send_error_json(400, "the request is malformed")
            return
        if self.path.endswith(("/tokenize", "/count_tokens")):
            self.send_json(200, {"count": length, "input_tokens": length})
        elif is_too_long:
            self.send_error_json(400, "the request exceeds the maximum context length")
        elif POISON in prompt:
            self.send_error_json(500, "internal server error")
        else:
            self.answer(body, length)

    def answer(self, body: Any, prompt_tokens: int) -> None:
        choices = range(body.get("n", 1))
        tokens = body.get("max_tokens", CONTEXT_TOKENS - prompt_tokens)
        usage = {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": tokens * len(choices),
        }

        def reply(field: str, text: str, **more: object) -> dict[str, object]:
            output = {field: {"content": text}, "text": text, **more}
            return {"id": "1", "choices": [{"index": i, **output} for i in choices]}

        self.pause(prompt_tokens * PROMPT_TOKEN_SECONDS)
        steps = self.steps(tokens, len(choices))
        if not body.get("stream"):
            whole = reply("message", "".join(steps), finish_reason="length")
            self.send_json(200, whole | {"usage": usage})
            return
        self.send_response(200)
        self.send_header("content-type", "text/event-stream")
        self.send_header("transfer-encoding", "chunked")
        self.end_headers()
        logprobs = "x" * LOGPROBS_BYTES if body.get("logprobs") else None
        for token in steps:
            self.send_event(json.dumps(reply("delta", token, logprobs=logprobs)))
        self.send_event(json.dumps(reply("delta", "", finish_reason="length")))
        self.send_event(json.dumps({"id": "1", "choices": [], "usage": usage}))
        self.send_event("[DONE]")
        self.wfile.write(b"0\r\n\r\n")

    def steps(self, tokens: int, sequences: int) -> Iterator[str]:
        running = self.server.sequences
        due = time.monotonic()
        for _ in range(tokens):
            running[self] = sequences
            step = TOKEN_SECONDS * max(1, sum(running.copy().values()) / SLOTS)
            due = max(due, time.monotonic() - MAX_CATCH_UP_SECONDS) + step
            try:
                self.pause(max(0, due - time.monotonic()))
            finally:
                del running[self]
            yield TOKEN

    def pause(self, seconds: float) -> None:
        """Waits, and raises if the client hangs up meanwhile."""
        poll = select.poll()
        poll.register(self.connection, select.POLLIN)
        if poll.poll(seconds * 1000):
            raise ConnectionAbortedError

    def send_event(self, data: str) -> None:
        event = f"data: {data}\n\n".encode()
        self.wfile.write(b"%x\r\n%s\r\n" % (len(event), event))

    def send_error_json(self, status: int, message: str) -> None:
        self.send_json(status, {"error": {"message": message}})

    def send_json(self, status: int, document: object) -> None:
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


if __name__ == "__main__":
    Engine(int(sys.argv[1])).serve_forever()
