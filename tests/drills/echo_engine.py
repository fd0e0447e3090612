"""An engine that passes for vLLM, and whose every token names its request.

    echo_engine.py NAME PORT RECORD VERSION

The first word of a prompt is the request's nonce, which no other request has. If the
second word is "unframed", a stream is sent without chunked encoding. The tokens are
"NONCE.0;", "NONCE.1;" and so on. The engine adds two lines to the file RECORD for each
request. It shares no code with usher, so its record is independent evidence.

    begin ID NONCE NAME:PORT PROMPT_TOKENS
    end ID OUTPUT_TOKENS MONOTONIC_SECONDS

It can continue an answer. That is the text after the first ";" of a completion's
prompt, or a chat's last message with `continue_final_message`.

A VERSION that starts with "failing" or "refusing" answers every request with 500 or
400, and one that starts with "crashing" exits at once. Any other works.
"""

import contextlib
import itertools
import json
import os
import re
import select
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import Any

TOKEN_SECONDS = 0.02
# Every other write of a stream stops this many bytes before the end of its event, so
# that a cut connection can also fall inside an event.
HELD_BACK_BYTES = 15
# A token is a word, and ends at the latest with a semicolon.
TOKEN = re.compile(r"[^;\s]+;?|;")
ERROR_STATUSES = {"failing": 500, "refusing": 400}


def count_tokens(text: str) -> int:
    return len(TOKEN.findall(text))


@dataclass
class Job:
    """One request, with what the engine has read out of it."""

    id: str
    body: Any
    is_chat: bool
    prompt: str
    # The answer so far, from which the engine goes on.
    earlier_output: str

    @staticmethod
    def read(id: str, body: Any) -> "Job":
        if "messages" not in body:
            prompt, separator, earlier_output = body["prompt"].partition(";")
            return Job(id, body, False, prompt + separator, earlier_output)
        texts = [message["content"] for message in body["messages"]]
        earlier_output = texts.pop() if body.get("continue_final_message") else ""
        return Job(id, body, True, " ".join(texts), earlier_output)

    def usage(self) -> dict[str, int]:
        prompt_tokens = count_tokens(self.prompt) + count_tokens(self.earlier_output)
        return {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": self.body["max_tokens"],
            "total_tokens": prompt_tokens + self.body["max_tokens"],
        }

    def whole_reply(self, text: str) -> object:
        message = {"role": "assistant", "content": text}
        output = {"message": message} if self.is_chat else {"text": text}
        choice = {**output, "finish_reason": "length"}
        return {"id": self.id, "choices": [choice], "usage": self.usage()}

    def events(self, tokens: Iterator[str]) -> Iterator[str]:
        """Yields the data of each event of a stream."""

        def event(text: str, finish_reason: str | None = None, **role: str) -> str:
            delta = {**role, "content": text}
            output = {"delta": delta} if self.is_chat else {"text": text}
            choice = {"index": 0, **output, "finish_reason": finish_reason}
            return json.dumps({"id": self.id, "choices": [choice]})

        if self.is_chat:
            yield event("", role="assistant")
        yield from map(event, tokens)
        yield event("", "length")
        if self.body.get("stream_options", {}).get("include_usage"):
            yield json.dumps({"id": self.id, "choices": [], "usage": self.usage()})
        yield "[DONE]"


class Engine(ThreadingHTTPServer):
    request_queue_size = 256

    def __init__(self, name: str, port: str, record: str, version: str) -> None:
        kind = version.split("-")[0]
        if kind == "crashing":
            sys.exit("this version cannot start")
        super().__init__(("127.0.0.1", int(port)), Handler)
        self.name = name
        self.error_status = ERROR_STATUSES.get(kind)
        self.request_numbers = itertools.count()
        self.record = open(record, "ab", buffering=0)
        # The handlers that are generating tokens.
        self.running: set[Handler] = set()


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True
    server: Engine
    # The number of tokens that the present request has made.
    output_tokens = 0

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
            self.send_json(200, {"data": [{"id": "echo", "owned_by": "vllm"}]})
        else:
            self.send_json(404, None)

    def do_POST(self) -> None:
        length = int(self.headers["content-length"])
        body = self.rfile.read(length)
        if len(body) < length:
            raise ConnectionAbortedError
        if status := self.server.error_status:
            self.send_json(status, {"error": {"message": "this version is bad"}})
            return
        job_id = f"{os.getpid()}-{next(self.server.request_numbers)}"
        job = Job.read(job_id, json.loads(body))
        nonce, *other_words = job.prompt.split()
        engine = f"{self.server.name}:{self.server.server_port}"
        prompt_tokens = job.usage()["prompt_tokens"]
        self.write_record("begin", job_id, nonce, engine, prompt_tokens)
        self.output_tokens = 0
        self.server.running.add(self)
        try:
            first = count_tokens(job.earlier_output)
            tokens = self.generate(nonce, range(first, first + job.body["max_tokens"]))
            if job.body.get("stream"):
                is_chunked = other_words[:1] != ["unframed"]
                self.send_stream(job.events(tokens), is_chunked)
            else:
                self.send_json(200, job.whole_reply("".join(tokens)))
        finally:
            self.write_record("end", job_id, self.output_tokens, time.monotonic())
            self.server.running.discard(self)

    def write_record(self, *words: object) -> None:
        self.server.record.write(f"{' '.join(map(str, words))}\n".encode())

    def generate(self, nonce: str, indexes: range) -> Iterator[str]:
        """Yields a token every TOKEN_SECONDS, and raises if the client hangs up."""
        for index in indexes:
            # `select` also does the waiting, since time.sleep fails under libfaketime.
            readable, _, _ = select.select([self.connection], [], [], TOKEN_SECONDS)
            if readable:
                raise ConnectionAbortedError
            self.output_tokens += 1
            yield f"{nonce}.{index};"

    def send_json(self, status: int, document: object) -> None:
        body = json.dumps(document).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def send_stream(self, events: Iterator[str], is_chunked: bool) -> None:
        """Sends server-sent events with the given data.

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
        for index, event in enumerate(events):
            text = f"{held_back}data: {event}\n\n"
            end = len(text) - HELD_BACK_BYTES if index % 2 else len(text)
            write(text[:end])
            held_back = text[end:]
        if held_back:
            write(held_back)
        # An empty chunk ends a chunked body.
        write("")


if __name__ == "__main__":
    Engine(*sys.argv[1:]).serve_forever()
