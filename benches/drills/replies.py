"""One request, and the verdict on what came back for it."""

import contextlib
import enum
import http.client
import json
import select
import threading
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

# Far beyond any fault, and any of usher's own time limits.
PATIENCE = 90


class Verdict(enum.Enum):
    WHOLE = "whole"
    REFUSED = "refused"
    BROKEN = "visibly broken"
    ABANDONED = "abandoned by the client"
    CUT = "silently cut"
    WRONG = "not the caller's own"
    HUNG = "never ended"


VIOLATIONS = {Verdict.CUT, Verdict.WRONG, Verdict.HUNG}


@dataclass(frozen=True)
class Request:
    nonce: str
    endpoint: str
    tokens: int = 3
    stream: bool = False
    tgi: bool = False  # Which usher translates. OpenAI's bodies pass through.
    unframed: bool = False
    padding: int = 0
    abandon: bool = False

    def path(self) -> str:
        return ("/generate_stream" if self.stream else "/generate") if self.tgi else "/v1/completions"

    def body(self) -> dict[str, object]:
        prompt = f"{self.nonce} {'unframed' if self.unframed else 'framed'} {'x' * self.padding}"
        if self.tgi:
            return {"inputs": prompt, "parameters": {"max_new_tokens": self.tokens}}
        return {"model": self.endpoint, "prompt": prompt, "max_tokens": self.tokens, "stream": self.stream}


@dataclass
class Reply:
    status: int = 0
    body: bytes = b""
    trouble: Exception | None = None


class Connections(threading.local):
    """Kept alive, since that is how one caller's bytes could reach the next."""

    def __init__(self) -> None:
        self.idle: dict[str, http.client.HTTPConnection] = {}

    def post(self, url: str, body: object, bearer: str = "", abandon: bool = False) -> Reply:
        parts, reply = urlsplit(url), Reply()
        connection = self.idle.pop(parts.netloc, None)
        if not connection or not is_open(connection):
            connection = http.client.HTTPConnection(parts.netloc, timeout=PATIENCE)
        headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {bearer}"} if bearer else {})
        try:
            connection.request("POST", parts.path, json.dumps(body).encode(), headers)
            response = connection.getresponse()
            reply.status = response.status
            while piece := response.read1():
                reply.body += piece
                if abandon:
                    raise InterruptedError
            if response.length:
                raise http.client.IncompleteRead(b"", response.length)
            response.close()
            self.idle[parts.netloc] = connection
        except (OSError, http.client.HTTPException) as error:
            reply.trouble = error
            connection.close()
        for oldest in list(self.idle)[:-6]:
            self.idle.pop(oldest).close()
        return reply


def is_open(connection: http.client.HTTPConnection) -> bool:
    poll = select.poll()
    if connection.sock:
        poll.register(connection.sock, select.POLLIN)
    return not poll.poll(0)


def judge(request: Request, reply: Reply) -> Verdict:
    """A failure has to show in HTTP itself, since simple clients look at nothing else."""
    if isinstance(reply.trouble, TimeoutError):
        return Verdict.HUNG
    if reply.status != 200:
        return Verdict.REFUSED
    expected = "".join(f"{request.nonce}.{index} " for index in range(request.tokens))
    try:
        text, has_ended = read_stream(request, reply.body) if request.stream else read_plain(request, reply.body)
    except (ValueError, LookupError, TypeError):
        return Verdict.WRONG
    if not expected.startswith(text):
        return Verdict.WRONG
    if reply.trouble:
        return Verdict.ABANDONED if isinstance(reply.trouble, InterruptedError) else Verdict.BROKEN
    if has_ended and text == expected:
        return Verdict.WHOLE
    return Verdict.CUT


def read_plain(request: Request, body: bytes) -> tuple[str, bool]:
    with contextlib.suppress(json.JSONDecodeError):
        document = json.loads(body)
        return document["generated_text"] if request.tgi else document["choices"][0]["text"], True
    return "", False


def read_stream(request: Request, body: bytes) -> tuple[str, bool]:
    text, has_ended = "", False
    for line in body.split(b"\n")[:-1]:
        if line == b"data: [DONE]":
            has_ended = True
        elif line.startswith(b"data:") and "error" not in (event := json.loads(line[5:])):
            text += piece_of(request, event)
            has_ended = event.get("generated_text") == text
    return text, has_ended


def piece_of(request: Request, event: Any) -> str:
    return str(event["token"]["text"] if request.tgi else event["choices"][0]["text"])
