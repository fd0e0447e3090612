"""Sends one request of the drills (load under injected faults), and judges its reply.

The engine is echo_engine.py, which reads the nonce and the framing from the prompt.
"""

import enum
import http.client
import json
import select
import threading
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import urlsplit

# This is far longer than any fault, and than a request may wait in a gateway's queue.
TIMEOUT_SECONDS = 90
MAX_IDLE_CONNECTIONS = 6


class Verdict(enum.Enum):
    WHOLE = "whole"
    # Any status but 200, or a connection that failed before it gave a status.
    REFUSED = "refused"
    # A 200 whose body broke off in a way that HTTP shows.
    BROKEN = "visibly broken"
    ABANDONED = "abandoned by the client"
    # A 200 that ended cleanly in HTTP, but lacks tokens or its end marker.
    CUT = "silently cut"
    # A 200 with text other than this request's, or with JSON of the wrong shape.
    WRONG = "not the caller's own"
    # A stream with a seam: several ids, several roles, or wrong token counts.
    SEAMED = "badly resumed"
    # Nothing arrived for TIMEOUT_SECONDS.
    HUNG = "never ended"


# No fault excuses these verdicts.
VIOLATIONS = {Verdict.CUT, Verdict.WRONG, Verdict.SEAMED, Verdict.HUNG}


class Api(enum.Enum):
    """usher passes OpenAI's two APIs through, and translates TGI's."""

    CHAT = enum.auto()
    COMPLETIONS = enum.auto()
    TGI = enum.auto()


@dataclass(frozen=True)
class Request:
    # A word that is unique to this request. The engine repeats it in every token.
    nonce: str
    endpoint: str
    tokens: int = 3
    stream: bool = False
    api: Api = Api.COMPLETIONS
    # Whether the engine streams without chunked encoding, and closes at the end.
    unframed: bool = False
    # The number of words, of four bytes each, by which the prompt is made longer.
    padding: int = 0
    # Whether the client hangs up after the first piece of the answer.
    abandon: bool = False
    # The seconds after which the client hangs up if no answer has begun.
    patience: float | None = None

    def prompt_tokens(self) -> int:
        """Returns the length of the prompt, as the engine counts it."""
        return 3 + self.padding

    def path(self) -> str:
        if self.api == Api.CHAT:
            return "/v1/chat/completions"
        if self.api == Api.COMPLETIONS:
            return "/v1/completions"
        return "/generate_stream" if self.stream else "/generate"

    def body(self) -> dict[str, object]:
        framing = "unframed" if self.unframed else "framed"
        prompt = f"{self.nonce} {framing} {'pad ' * self.padding};"
        if self.api == Api.TGI:
            return {"inputs": prompt, "parameters": {"max_new_tokens": self.tokens}}
        body = {"model": self.endpoint, "max_tokens": self.tokens}
        if self.stream:
            body |= {"stream": True, "stream_options": {"include_usage": True}}
        if self.api == Api.CHAT:
            return body | {"messages": [{"role": "user", "content": prompt}]}
        return body | {"prompt": prompt}


@dataclass
class Reply:
    # The HTTP status, or 0 if none arrived.
    status: int = 0
    body: bytes = b""
    # The reason why the exchange ended early, if it did.
    error: Exception | None = None


class ClientHungUp(OSError):
    """The client has left on purpose, before the end of the answer."""


class Connections(threading.local):
    """Each thread's keep-alive connections.

    They are reused, because that is how one caller's bytes could reach the next.
    """

    def __init__(self) -> None:
        # The idle connections by address, with the least recently used first.
        self.idle: dict[str, http.client.HTTPConnection] = {}

    def post(
        self, url: str, body: object, bearer: str = "", request: Request | None = None
    ) -> Reply:
        """Sends `body`, and hangs up early if `request` says so."""
        parts = urlsplit(url)
        connection = self.take(parts.netloc)
        headers = {"content-type": "application/json"}
        if bearer:
            headers["authorization"] = f"Bearer {bearer}"
        reply = Reply()
        try:
            connection.request("POST", parts.path, json.dumps(body).encode(), headers)
            patience = request and request.patience
            if patience and not has_input(connection, patience):
                raise ClientHungUp
            response = connection.getresponse()
            reply.status = response.status
            while piece := response.read1():
                reply.body += piece
                if request and request.abandon:
                    raise ClientHungUp
            # `read1` does not complain about a body that is shorter than announced.
            if response.length:
                raise http.client.IncompleteRead(b"", response.length)
            response.close()
            self.keep(parts.netloc, connection)
        except (OSError, http.client.HTTPException) as error:
            reply.error = error
            connection.close()
        return reply

    def take(self, address: str) -> http.client.HTTPConnection:
        connection = self.idle.pop(address, None)
        if connection and not has_input(connection):
            return connection
        return http.client.HTTPConnection(address, timeout=TIMEOUT_SECONDS)

    def keep(self, address: str, connection: http.client.HTTPConnection) -> None:
        self.idle[address] = connection
        for old_address in list(self.idle)[:-MAX_IDLE_CONNECTIONS]:
            self.idle.pop(old_address).close()


def has_input(connection: http.client.HTTPConnection, seconds: float = 0) -> bool:
    """Returns whether the server closes the connection or writes to it in that time."""
    poll = select.poll()
    if connection.sock:
        poll.register(connection.sock, select.POLLIN)
    return bool(poll.poll(seconds * 1000))


@dataclass
class Answer:
    """The generated text in a reply."""

    text: str = ""
    # Whether the reply has the end marker of its dialect.
    has_ended: bool = False
    # The rest is only for OpenAI's streams: the ids of the events, the number of events
    # that name a role, and each event's counts of prompt and output tokens.
    ids: set[str] = field(default_factory=set)
    role_events: int = 0
    usages: list[tuple[int, int]] = field(default_factory=list)


def judge(request: Request, reply: Reply) -> Verdict:
    """Returns the verdict on a reply.

    A failure has to show in HTTP itself, since simple clients look at nothing else.
    """
    if isinstance(reply.error, TimeoutError):
        return Verdict.HUNG
    if reply.status == 0 and isinstance(reply.error, ClientHungUp):
        return Verdict.ABANDONED
    if reply.status != 200:
        return Verdict.REFUSED
    expected = "".join(f"{request.nonce}.{index};" for index in range(request.tokens))
    read_answer = read_stream if request.stream else read_plain
    try:
        answer = read_answer(request, reply.body)
    except (ValueError, LookupError, TypeError):
        return Verdict.WRONG
    if not expected.startswith(answer.text):
        return Verdict.WRONG
    if isinstance(reply.error, ClientHungUp):
        return Verdict.ABANDONED
    if reply.error:
        return Verdict.BROKEN
    if not answer.has_ended or answer.text != expected:
        return Verdict.CUT
    return Verdict.SEAMED if has_seam(request, answer) else Verdict.WHOLE


def count_received_tokens(request: Request, reply: Reply) -> int:
    """Counts the tokens in a reply that `judge` has found no violation in."""
    read_answer = read_stream if request.stream else read_plain
    if reply.status != 200:
        return 0
    return read_answer(request, reply.body).text.count(";")


def has_seam(request: Request, answer: Answer) -> bool:
    """Returns whether a whole stream shows that more than one engine has written it."""
    if not request.stream or request.api == Api.TGI:
        return False
    return (
        len(answer.ids) != 1
        or answer.role_events != (1 if request.api == Api.CHAT else 0)
        or answer.usages != [(request.prompt_tokens(), request.tokens)]
    )


def read_plain(request: Request, body: bytes) -> Answer:
    try:
        document = json.loads(body)
    except json.JSONDecodeError:
        return Answer()
    if request.api == Api.TGI:
        return Answer(document["generated_text"], has_ended=True)
    choice = document["choices"][0]
    text = choice["message"]["content"] if request.api == Api.CHAT else choice["text"]
    return Answer(text, has_ended=True)


def read_stream(request: Request, body: bytes) -> Answer:
    answer = Answer()
    *whole_lines, _unfinished_line = body.split(b"\n")
    for line in whole_lines:
        if line == b"data: [DONE]":
            answer.has_ended = True
        elif line.startswith(b"data:"):
            event = json.loads(line.removeprefix(b"data:"))
            if "error" in event:
                continue
            if request.api == Api.TGI:
                answer.text += str(event["token"]["text"])
                # TGI's end marker is an event that repeats the whole text.
                answer.has_ended = event.get("generated_text") == answer.text
            else:
                add_openai_event(answer, event)
    return answer


def add_openai_event(answer: Answer, event: Any) -> None:
    answer.ids.add(event["id"])
    if usage := event.get("usage"):
        answer.usages.append((usage["prompt_tokens"], usage["completion_tokens"]))
    for choice in event["choices"]:
        if "delta" in choice:
            answer.text += choice["delta"]["content"]
            answer.role_events += "role" in choice["delta"]
        else:
            answer.text += choice["text"]
