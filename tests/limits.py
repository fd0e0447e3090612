"""Tries eight limits of docs/api.md at their value and just beyond, with memory capped.

    cargo build --release && python3 tests/limits.py [PART…]

The parts are body, memory, route, nesting, cost, event, workers and waiting. The cap is
256 MiB, or 512 MiB for a key's share of the memory, for 10,000 sidecars and for the
waiting requests. It is set as RLIMIT_DATA, so an allocation beyond it ends the process.
Each row of the table has processes of its own. A refusal has to name the limit, and has
to come within a second of the request's first byte.
"""

import asyncio
import contextlib
import http.client
import json
import multiprocessing
import os
import resource
import select
import socket
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

from harness.client import call, chunk, connect, raw_post
from harness.gateway import API_KEY, JOIN_TOKEN, Gateway
from harness.mock_engine import mock_engine
from harness.processes import Process, Server
from harness.procfs import peak_resident_megabytes
from harness.tables import TargetTable
from harness.testbed import Testbed, bare_engine_table
from harness.wait import comes_true

KIB = 2**10
MIB = 2**20
MEMORY_CAP = 256 * MIB
# The cap for the rows that have 10,000 sidecars or connections, or many large bodies.
LARGE_MEMORY_CAP = 512 * MIB
MAX_REFUSAL_SECONDS = 1
# Only the end of an answer is kept, since some are larger than the cap.
KEPT_ANSWER_BYTES = 16 * MIB
COMPLETIONS = "/v1/completions"

# usher's default limits.
KEY_SHARE_BYTES = 256 * MIB
MAX_EVENT_BYTES = 8 * MIB
MAX_WORKERS = 10_000
MAX_WAITING = 10_000


@dataclass
class Reply:
    """An HTTP reply, or the result of a command put in the same form."""

    # This is 0 if no reply came. A command always has 200, and fails by `is_whole`.
    status: int
    body: bytes
    seconds: float
    # Whether the body arrived without an error, or else whether the command succeeded.
    is_whole: bool = True

    @property
    def is_accepted(self) -> bool:
        return self.status == 200 and self.is_whole


@dataclass
class Outcome:
    """What happened at one limit, which is one row of the table."""

    name: str
    is_accepted_at_limit: bool
    reply_above_limit: Reply
    # The words that the refusal has to contain.
    expected_text: str
    # usher's peak memory, or None if its process has died.
    peak_megabytes: float | None
    memory_cap: int = MEMORY_CAP


def exchange(client: socket.socket, request: bytes) -> Reply:
    """Sends a raw request, and returns the reply."""

    def send() -> None:
        with contextlib.suppress(OSError):
            client.sendall(request)

    start = time.monotonic()
    # A large request is sent from a thread, since its refusal may come before its end.
    if len(request) > 16 * KIB:
        threading.Thread(target=send, daemon=True).start()
    else:
        send()
    return read_reply(client, start)


def read_reply(client: socket.socket, start: float) -> Reply:
    response = http.client.HTTPResponse(client)
    body = bytearray()
    is_whole = True
    try:
        response.begin()
        while piece := response.read1(MIB):
            body += piece
            del body[:-KEPT_ANSWER_BYTES]
    except (OSError, http.client.HTTPException):
        is_whole = False
    status = 0 if response.headers is None else response.status
    return Reply(status, bytes(body), time.monotonic() - start, is_whole)


def peak_if_alive(server: Server) -> float | None:
    """Returns the server's peak megabytes, or None if it no longer answers."""
    try:
        call(f"{server.url}/healthz")
        return peak_resident_megabytes(server.process.pid)
    except OSError:
        return None


def peak_until_exit(process: Process) -> float:
    """Waits for a process to exit, and returns its peak megabytes.

    It polls, because the figure from `wait4` includes the fork of this script that the
    process began as.
    """
    peak = 0.0
    while not os.waitid(os.P_PID, process.pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        with contextlib.suppress(IndexError):
            peak = peak_resident_megabytes(process.pid)
        time.sleep(0.001)
    process.wait()
    return peak


def padded(template: str, size: int) -> bytes:
    """Returns the template with its `…` replaced by enough letters to reach `size`."""
    return template.replace("…", "x" * (size - len(template) + 1)).encode()


class LargeEventStream:
    """Writes a mock engine's stream: a small event, then one of `event_bytes`."""

    OPENING = b'{"choices":[{"index":0,"text":"'
    CLOSING = b'"}]}'

    def __init__(self) -> None:
        self.event_bytes = 100

    async def write(self, writer: asyncio.StreamWriter) -> None:
        small_event = b"data: " + self.OPENING + b"x" + self.CLOSING + b"\n\n"
        writer.write(chunk(small_event + b"data: " + self.OPENING))
        bytes_left = self.event_bytes - len(self.OPENING) - len(self.CLOSING)
        while bytes_left > MIB:
            writer.write(chunk(b"x" * MIB))
            await writer.drain()
            bytes_left -= MIB
        writer.write(chunk(b"x" * bytes_left + self.CLOSING + b"\n\n"))


@dataclass
class Target:
    """The gateway or the sidecar whose limit is tried, in front of a mock engine."""

    testbed: Testbed
    gateway: Gateway
    server: Server
    stream: LargeEventStream

    def post(self, path: str, body: bytes, chunked: bool = False) -> Reply:
        is_gateway = self.server is self.gateway
        key = API_KEY if is_gateway else self.gateway.ticket()["signature"]
        client = self.testbed.enter_context(connect(self.server.address))
        return exchange(client, raw_post(path, body, key, chunked))


@contextlib.contextmanager
def running_target(role: str) -> Iterator[Target]:
    """Starts a pool with one worker. `role` is "gateway" or "sidecar"."""
    with Testbed(memory_cap=MEMORY_CAP) as testbed:
        stream = LargeEventStream()
        engine_url = testbed.enter_context(mock_engine(stream.write))
        testbed.write_config("" if role == "sidecar" else bare_engine_table(engine_url))
        gateway = testbed.start_gateway()
        server: Server = gateway
        if role == "sidecar":
            server = testbed.start_sidecar(gateway.url, engine_url)
        gateway.wait_for_workers(1)
        yield Target(testbed, gateway, server, stream)


def try_bodies(
    name: str,
    role: str,
    path: str,
    at_limit: bytes,
    above_limit: bytes,
    expected_text: str,
    chunked: bool = False,
) -> Outcome:
    with running_target(role) as target:
        refusal = target.post(path, above_limit, chunked)
        is_accepted = target.post(path, at_limit, chunked).is_accepted
        peak = peak_if_alive(target.server)
    return Outcome(name, is_accepted, refusal, expected_text, peak)


def try_body_size(
    name: str, role: str, path: str, template: str, size: int, expected_text: str
) -> Iterator[Outcome]:
    """Tries a limit on a body's size, in both of HTTP's framings."""
    at_limit = padded(template, size)
    above_limit = padded(template, size + 1)
    for framing in ["Content-Length", "chunked"]:
        yield try_bodies(
            f"{name}, {framing}",
            role,
            path,
            at_limit,
            above_limit,
            expected_text,
            chunked=framing == "chunked",
        )


def body_limit() -> Iterator[Outcome]:
    template = '{"model":"llm","stream":true,"prompt":"…"}'
    for role in ["gateway", "sidecar"]:
        name = f"body of 32 MiB at the {role}"
        yield from try_body_size(
            name, role, COMPLETIONS, template, 32 * MIB, "32.0 MiB"
        )


def body_memory_limit() -> Iterator[Outcome]:
    # usher adds 4 KiB to each body for its parsed fields.
    count = 16
    size = KEY_SHARE_BYTES // count - 4 * KIB
    template = '{"model":"llm","stream":true,"prompt":"…"}'
    request = raw_post(COMPLETIONS, padded(template, size), API_KEY)

    with Testbed(memory_cap=LARGE_MEMORY_CAP) as testbed:
        stream = LargeEventStream()
        engine_url = testbed.enter_context(mock_engine(stream.write))
        testbed.write_config(bare_engine_table(engine_url))
        gateway = testbed.start_gateway()
        gateway.wait_for_workers(1)
        clients = [
            testbed.enter_context(connect(gateway.address)) for _ in range(count + 1)
        ]
        # Each upload stays in memory for as long as its last byte is missing.
        for client in clients[:count]:
            client.sendall(request[:-1])
        small_request = raw_post(COMPLETIONS, padded(template, KIB), API_KEY)
        refusal = exchange(clients[count], small_request)
        replies = [exchange(client, request[-1:]) for client in clients[:count]]
        is_accepted = all(reply.is_accepted for reply in replies)
        peak = peak_if_alive(gateway)
    name = "one key's 256 MiB of bodies"
    expected_text = "limits.body_memory"
    yield Outcome(name, is_accepted, refusal, expected_text, peak, LARGE_MEMORY_CAP)


def route_body_limit() -> Iterator[Outcome]:
    name = "body of 64 KiB at `/route/`"
    template = '{"endpoint":"llm","prefix":"…"}'
    yield from try_body_size(name, "gateway", "/route/", template, 64 * KIB, "64.0 KiB")


def nesting_limit() -> Iterator[Outcome]:
    def nested(depth: int) -> bytes:
        # The object itself is the first level.
        arrays = b"[" * (depth - 1) + b"]" * (depth - 1)
        fields = b'"endpoint":"llm","model":"llm","stream":true,"prompt":"x"'
        return b'{%s,"deep":%s}' % (fields, arrays)

    for place, role, path in [
        ("`/route/`", "gateway", "/route/"),
        ("the gateway", "gateway", COMPLETIONS),
        ("the sidecar", "sidecar", COMPLETIONS),
    ]:
        name = f"JSON 128 deep at {place}"
        yield try_bodies(name, role, path, nested(128), nested(129), "limit of 128")


def cost_limit() -> Iterator[Outcome]:
    def with_cost(cost: int) -> bytes:
        return json.dumps({"endpoint": "llm", "cost": cost}).encode()

    for label, limit, beyond in [("10⁹", 10**9, 10**9 + 1), ("0", 0, -1)]:
        yield try_bodies(
            f"`cost` of {label}",
            "gateway",
            "/route/",
            with_cost(limit),
            with_cost(beyond),
            "between 0 and the limit of 1000000000",
        )


def event_limit() -> Iterator[Outcome]:
    expected_text = f"limit of {MAX_EVENT_BYTES} bytes"
    openai_body = b'{"model":"llm","stream":true,"prompt":"x"}'
    tgi_body = b'{"inputs":"x"}'
    for place, role, path, body in [
        ("through the proxy", "gateway", COMPLETIONS, openai_body),
        ("translated by the sidecar", "sidecar", "/generate_stream", tgi_body),
    ]:
        for remark, too_many_bytes in [
            ("", MAX_EVENT_BYTES + 1),
            (", and one of twice the cap", 2 * MEMORY_CAP),
        ]:
            with running_target(role) as target:
                target.stream.event_bytes = MAX_EVENT_BYTES
                reply = target.post(path, body)
                target.stream.event_bytes = too_many_bytes
                refusal = target.post(path, body)
                peak = peak_if_alive(target.server)
            name = f"event of 8 MiB {place}{remark}"
            is_accepted = reply.is_accepted and len(reply.body) >= MAX_EVENT_BYTES
            yield Outcome(name, is_accepted, refusal, expected_text, peak)

    reply, peak_at_limit = read_event_with_load_tester(MAX_EVENT_BYTES)
    refusal, peak_above = read_event_with_load_tester(MAX_EVENT_BYTES + 1)
    name = "event of 8 MiB in `usher load`"
    peak = max(peak_at_limit, peak_above)
    yield Outcome(name, reply.is_accepted, refusal, expected_text, peak)


def read_event_with_load_tester(event_bytes: int) -> tuple[Reply, float]:
    """Returns how `usher load` took an event of this size, and its peak megabytes."""
    stream = LargeEventStream()
    stream.event_bytes = event_bytes
    flags = "--backend openai --prompt x --requests 1 --per-request request.json"
    with Testbed(memory_cap=MEMORY_CAP) as testbed:
        engine_url = testbed.enter_context(mock_engine(stream.write))
        peak = peak_until_exit(testbed.start_load("--url", engine_url, *flags.split()))
        request = json.loads((testbed.folder / "request.json").read_text())
    error = str(request["error"]).encode()
    is_whole = request["outcome"] == "completed"
    return Reply(200, error, request["e2el_ms"] / 1e3, is_whole), peak


def answer_reachability_checks(listener: socket.socket) -> None:
    """Answers the call by which the gateway checks that it can reach a new sidecar.

    The calls go to /WORKER/…/NONCE, hundreds a second and each on a new connection.
    Python's HTTP server would fall behind.
    """
    while True:
        caller, _ = listener.accept()
        with caller, contextlib.suppress(OSError, IndexError):
            segments = caller.recv(4096).decode().split()[1].split("/")
            body = json.dumps({"worker": segments[1], "nonce": segments[-1]})
            head = f"HTTP/1.1 200 OK\r\ncontent-length: {len(body)}\r\n\r\n"
            caller.sendall((head + body).encode())


def join_request(name: str, sidecar_address: str) -> bytes:
    message = {
        "protocol": 1,
        "endpoint": "llm",
        "worker": name,
        # The secret with which a sidecar proves that the worker's id is its own.
        "claim": name,
        "relay": False,
        "price": 1,
        "listen": sidecar_address,
        "advertise": f"http://{sidecar_address}/{name}",
    }
    return raw_post("/workers/join", json.dumps(message).encode(), JOIN_TOKEN)


def report_request(name: str, join_reply: Reply) -> bytes:
    message = {
        "number": 1,
        "condition": {"state": "ready", "reason": ""},
        "max_waiting": 0,
        "open": [],
        "finished": [],
    }
    secret = json.loads(join_reply.body).get("secret", "")
    return raw_post(f"/workers/{name}/report", json.dumps(message).encode(), secret)


def exchange_at_once(
    clients: list[socket.socket], requests: list[bytes]
) -> list[Reply]:
    """Sends a request on each connection, and only then reads the replies."""
    start = time.monotonic()
    for client, request in zip(clients, requests, strict=True):
        client.sendall(request)
    return [read_reply(client, start) for client in clients]


def try_joined_workers() -> Outcome:
    """Joins as 10,000 sidecars, a hundred at a time, and then as one more."""
    batch_size = 100
    with Testbed(memory_cap=LARGE_MEMORY_CAP) as testbed:
        listener = socket.create_server(("127.0.0.1", 0), backlog=4096)
        testbed.enter_context(listener)
        address = f"127.0.0.1:{listener.getsockname()[1]}"
        sidecars = multiprocessing.Process(
            target=answer_reachability_checks, args=[listener]
        )
        sidecars.start()
        testbed.callback(sidecars.kill)
        # One script cannot send a report for each of them every second.
        testbed.write_config('report_timeout = "10m"')
        gateway = testbed.start_gateway()
        clients = [
            testbed.enter_context(connect(gateway.address)) for _ in range(batch_size)
        ]

        for first in range(0, MAX_WORKERS, batch_size):
            names = [f"w{number}" for number in range(first, first + batch_size)]
            joins = [join_request(name, address) for name in names]
            join_replies = exchange_at_once(clients, joins)
            exchange_at_once(clients, list(map(report_request, names, join_replies)))
            # At a faster pace, the gateway's checks would time out and be repeated.
            time.sleep(0.2)

        def all_serve() -> bool:
            ready = gateway.metric_sum("usher_workers", '"ready"')
            return ready == MAX_WORKERS and bool(gateway.ticket())

        is_accepted = comes_true(all_serve, timeout=20, interval=0.5)
        refusal = exchange(clients[0], join_request("last", address))
        peak = peak_if_alive(gateway)
    expected_text = f"limit of {MAX_WORKERS} workers"
    return Outcome(
        "10,000 sidecars", is_accepted, refusal, expected_text, peak, LARGE_MEMORY_CAP
    )


def check_config_with_workers(count: int) -> tuple[Reply, float]:
    """Returns how `usher check` took `count` bare engines, and its peak megabytes."""
    urls = [f"http://127.0.0.1:1/w{number}" for number in range(count)]
    with Testbed(memory_cap=MEMORY_CAP) as testbed:
        testbed.write_config("".join(bare_engine_table(url) for url in urls))
        start = time.monotonic()
        check = testbed.start(*testbed.usher(), "check", "usher.toml")
        peak = peak_until_exit(check)
        seconds = time.monotonic() - start
        return Reply(200, check.log.read_bytes(), seconds, check.returncode == 0), peak


def worker_limit() -> Iterator[Outcome]:
    yield try_joined_workers()

    reply, peak_at_limit = check_config_with_workers(MAX_WORKERS)
    refusal, peak_above = check_config_with_workers(MAX_WORKERS + 1)
    yield Outcome(
        "10,000 bare workers, in `usher check`",
        reply.is_accepted,
        refusal,
        f"limit of {MAX_WORKERS} workers",
        max(peak_at_limit, peak_above),
    )


def waiting_limit() -> Iterator[Outcome]:
    # Each request needs a connection, and the gateway gives connections 45% of its open
    # files. The 100 that are kept back cover this script's other calls.
    _, open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    count = min(MAX_WAITING, open_files // 20 * 9 - 100)
    name = f"{count:,} waiting requests"
    setting = ""
    if count < MAX_WAITING:
        name += f" (`limits.waiting`, since {open_files:,} open files hold no more)"
        setting = f"waiting = {count}"
    body = padded('{"model":"llm","stream":true,"max_tokens":1000,"prompt":"…"}', KIB)
    request = raw_post(COMPLETIONS, body, API_KEY)

    with Testbed(memory_cap=LARGE_MEMORY_CAP) as testbed:
        engine = testbed.start_engine("--step", "1s", "--cache-tokens", "0")
        testbed.write_config(f"""
            max_queue_time = "10m"
            {bare_engine_table(engine.url, "slots = 1")}
            [limits]
            {setting}
        """)
        gateway = testbed.start_gateway()
        gateway.wait_for_workers(1)

        def new_client() -> socket.socket:
            return testbed.enter_context(connect(gateway.address))

        # This request keeps the only slot for 1,000 s, so all the others wait.
        running = new_client()
        running.sendall(request)
        running.recv(1)
        waiting = select.poll()
        for _ in range(count):
            client = new_client()
            client.sendall(request)
            waiting.register(client, select.POLLIN)

        def is_queue_full() -> bool:
            return gateway.metric_sum("usher_queue_depth") == count

        is_full = comes_true(is_queue_full, timeout=20, interval=0.5)
        refusal = exchange(new_client(), request)
        # A connection with something to read would have been refused or closed.
        is_accepted = is_full and not waiting.poll(0)
        peak = peak_if_alive(gateway)
    expected_text = f"limit of {count} requests"
    yield Outcome(name, is_accepted, refusal, expected_text, peak, LARGE_MEMORY_CAP)


def print_outcome(table: TargetTable, outcome: Outcome) -> None:
    above = outcome.reply_above_limit
    misses = {
        "refused at the limit": not outcome.is_accepted_at_limit,
        "died": outcome.peak_megabytes is None,
    }
    if above.is_accepted:
        misses["not refused"] = True
        answer = "accepted"
        refusal_time = "–"
    else:
        misses["limit not named"] = outcome.expected_text.encode() not in above.body
        misses["slow"] = above.seconds >= MAX_REFUSAL_SECONDS
        answer = "an error" if above.status == 200 else str(above.status)
        refusal_time = f"{above.seconds * 1e3:,.1f} ms"
    table.print_row(
        outcome.name,
        "accepted" if outcome.is_accepted_at_limit else "refused",
        answer,
        refusal_time,
        "–" if outcome.peak_megabytes is None else f"{outcome.peak_megabytes:.0f} MB",
        f"{outcome.memory_cap // MIB} MiB",
        misses=misses,
    )


PARTS = {
    "body": body_limit,
    "memory": body_memory_limit,
    "route": route_body_limit,
    "nesting": nesting_limit,
    "cost": cost_limit,
    "event": event_limit,
    "workers": worker_limit,
    "waiting": waiting_limit,
}


def main() -> None:
    names = sys.argv[1:] or list(PARTS)
    if not set(names) <= set(PARTS):
        sys.exit(__doc__)
    table = TargetTable(
        "limit", "at it", "just beyond", "refused in", "peak memory", "cap"
    )
    for name in names:
        for outcome in PARTS[name]():
            print_outcome(table, outcome)
    if table.has_missed:
        sys.exit(1)


if __name__ == "__main__":
    main()
