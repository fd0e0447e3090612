"""Each stated limit, tried at the limit and just above it, with usher under a cap on its memory.

cargo build --release && python3 benches/limits.py [body|route|nesting|cost|event|workers|waiting]…

The cap is RLIMIT_DATA, so an allocation past it ends the process. Each row has processes of its own. A refusal has to
name the limit, and to come within a second of the request's first byte.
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
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from common import call, resident_megabytes, seconds_until
from scene import COMPLETIONS, KEY, Scene, Server, Table, bare_worker, chunk, post

KIB, MIB = 2**10, 2**20
CAP = 256 * MIB
CROWD_CAP = 512 * MIB


@dataclass
class Reply:
    status: int
    body: bytes
    seconds: float
    is_whole: bool = True

    @property
    def is_accepted(self) -> bool:
        return self.status == 200 and self.is_whole


@dataclass
class Trial:
    name: str
    is_accepted_at_limit: bool
    above: Reply
    # What the refusal has to say.
    limit: str
    # `None` if the process has died.
    peak: float | None
    cap: int = CAP


Trials = Iterator[Trial]


def exchange(client: socket.socket, request: bytes) -> Reply:
    """Reads while it sends, since a refusal may come long before the body's end."""

    def send() -> None:
        with contextlib.suppress(OSError):
            client.sendall(request)

    start, reply, body = time.monotonic(), http.client.HTTPResponse(client), bytearray()
    if len(request) > 16 * KIB:
        threading.Thread(target=send, daemon=True).start()
    else:
        send()
    try:
        reply.begin()
        while piece := reply.read1(MIB):
            body += piece
            del body[: -16 * MIB]
    except (OSError, http.client.HTTPException):
        return Reply(reply.status if reply.headers else 0, bytes(body), time.monotonic() - start, is_whole=False)
    return Reply(reply.status, bytes(body), time.monotonic() - start)


def peak_of(server: Server) -> float | None:
    with contextlib.suppress(OSError):
        call(f"http://{server.address}/healthz")
        return resident_megabytes(server.process.pid, peak=True)
    return None


def padded(template: str, size: int) -> bytes:
    return template.replace("…", "x" * (size - len(template) + 1)).encode()


class Events:
    """A stream that has one event with `size` bytes of data, after a small one."""

    TEMPLATE = '{"choices":[{"index":0,"text":"…"}]}'
    size = 100

    async def __call__(self, writer: asyncio.StreamWriter) -> None:
        start, end = self.TEMPLATE.encode().split("…".encode())
        writer.write(chunk(b"data: %sx%s\n\ndata: %s" % (start, end, start)))
        left = self.size - len(start) - len(end)
        while left > MIB:
            writer.write(chunk(b"x" * MIB))
            await writer.drain()
            left -= MIB
        writer.write(chunk(b"x" * left + end + b"\n\n"))


@dataclass
class Target:
    scene: Scene
    server: Server
    events: Events
    needs_tickets: bool

    def ask(self, path: str, body: bytes, chunked: bool = False) -> Reply:
        bearer = self.scene.ticket()["signature"] if self.needs_tickets else KEY
        return exchange(self.scene.connect(self.server.address), post(path, body, bearer, chunked))


@contextlib.contextmanager
def target(place: str) -> Iterator[Target]:
    with Scene(CAP) as scene:
        events, is_sidecar = Events(), place == "sidecar"
        engine = scene.mock_engine(events)
        gateway = scene.gateway("" if is_sidecar else bare_worker(engine))
        server = scene.sidecar(engine) if is_sidecar else gateway
        scene.await_workers(1)
        yield Target(scene, server, events, is_sidecar)


def bodies(name: str, place: str, path: str, at: bytes, above: bytes, limit: str, chunked: bool = False) -> Trial:
    with target(place) as it:
        refusal = it.ask(path, above, chunked)
        return Trial(name, it.ask(path, at, chunked).is_accepted, refusal, limit, peak_of(it.server))


def sizes(name: str, place: str, path: str, template: str, size: int, limit: str) -> Trials:
    at, above = padded(template, size), padded(template, size + 1)
    for framing, chunked in [("Content-Length", False), ("chunked", True)]:
        yield bodies(f"{name}, {framing}", place, path, at, above, limit, chunked)


def body() -> Trials:
    template = '{"model":"llm","stream":true,"prompt":"…"}'
    for place in ["gateway", "sidecar"]:
        yield from sizes(f"body of 32 MiB at the {place}", place, COMPLETIONS, template, 32 * MIB, "32.0 MiB")


def route() -> Trials:
    template = '{"endpoint":"llm","prefix":"…"}'
    yield from sizes("body of 64 KiB at `/route/`", "gateway", "/route/", template, 64 * KIB, "64.0 KiB")


def nesting() -> Trials:
    start = b'{"endpoint":"llm","model":"llm","stream":true,"prompt":"x","deep":'
    at, above = (start + b"[" * (depth - 1) + b"]" * (depth - 1) + b"}" for depth in [128, 129])
    for name, place, path in [
        ("`/route/`", "gateway", "/route/"),
        ("the gateway", "gateway", COMPLETIONS),
        ("the sidecar", "sidecar", COMPLETIONS),
    ]:
        yield bodies(f"JSON 128 deep at {name}", place, path, at, above, "limit of 128")


def cost() -> Trials:
    for name, costs in [("10⁹", [10**9, 10**9 + 1]), ("0", [0, -1])]:
        at, beyond = (json.dumps({"endpoint": "llm", "cost": cost}).encode() for cost in costs)
        yield bodies(f"`cost` of {name}", "gateway", "/route/", at, beyond, "between 0 and the limit of 1000000000")


def event() -> Trials:
    size, limit = 8 * MIB, f"limit of {8 * MIB} bytes"
    plain, translated = b'{"model":"llm","stream":true,"prompt":"x"}', b'{"inputs":"x"}'
    for name, place, path, request, above in [
        ("through the proxy", "gateway", COMPLETIONS, plain, size + 1),
        ("through the proxy, and one of twice the cap", "gateway", COMPLETIONS, plain, 2 * CAP),
        ("translated by the sidecar", "sidecar", "/generate_stream", translated, size + 1),
        ("translated by the sidecar, and one of twice the cap", "sidecar", "/generate_stream", translated, 2 * CAP),
    ]:
        with target(place) as it:
            replies = []
            for it.events.size in [size, above]:
                replies.append(it.ask(path, request))
            is_accepted = replies[0].is_accepted and len(replies[0].body) >= size
            yield Trial(f"event of 8 MiB {name}", is_accepted, replies[1], limit, peak_of(it.server))

    with Scene(CAP) as scene:
        events, replies, peaks = Events(), [], []
        engine = scene.mock_engine(events)
        for events.size in [size, size + 1]:
            tester = scene.start(f"load --url {engine} --backend openai --prompt x --requests 1 --per-request r")
            peaks.append(peak_until_exit(tester.pid))
            line = json.loads((scene.folder / "r").read_text())
            replies.append(
                Reply(200, str(line["error"]).encode(), line["e2el_ms"] / 1e3, line["outcome"] == "completed")
            )
        yield Trial("event of 8 MiB in `usher load`", replies[0].is_accepted, replies[1], limit, max(peaks))


def peak_until_exit(pid: int) -> float:
    """Polled, since the figure of `wait4` includes the copy of this script that the process began as."""
    peak = 0.0
    while not os.waitid(os.P_PID, pid, os.WEXITED | os.WNOHANG | os.WNOWAIT):
        with contextlib.suppress(IndexError):
            peak = resident_megabytes(pid, peak=True)
        time.sleep(0.001)
    return peak


def answer_as_sidecars(listener: socket.socket) -> None:
    """The gateway calls each at /NAME, hundreds a second and on a new connection. A full server would fall behind."""
    while True:
        with listener.accept()[0] as caller, contextlib.suppress(OSError, IndexError):
            path = caller.recv(4096).decode().split()[1].split("/")
            hello = json.dumps({"worker": path[1], "nonce": path[-1]})
            caller.sendall(f"HTTP/1.1 200 OK\r\ncontent-length: {len(hello)}\r\n\r\n{hello}".encode())


def workers() -> Trials:
    count = 10_000
    with Scene(CROWD_CAP) as scene:
        listener = scene.enter_context(socket.create_server(("127.0.0.1", 0), backlog=4096))
        answering = multiprocessing.Process(target=answer_as_sidecars, args=[listener])
        answering.start()
        scene.callback(answering.kill)
        # One script cannot report for all of them each second.
        gateway, sidecars = scene.gateway("report_timeout = '10m'"), f"127.0.0.1:{listener.getsockname()[1]}"
        clients = [scene.connect(gateway.address) for _ in range(100)]

        def join(name: str) -> bytes:
            message = {"protocol": 1, "endpoint": "llm", "worker": name, "claim": name, "relay": False, "price": 1}
            message |= {"listen": sidecars, "advertise": f"http://{sidecars}/{name}"}
            return post("/workers/join", json.dumps(message).encode(), "t")

        def report(name: str, welcome: Reply) -> bytes:
            ready = {"state": "ready", "reason": ""}
            message = {"number": 1, "condition": ready, "max_waiting": 0, "open": [], "finished": []}
            secret = json.loads(welcome.body).get("secret", "")
            return post(f"/workers/{name}/report", json.dumps(message).encode(), secret)

        def at_once(requests: Iterator[bytes]) -> list[Reply]:
            for client, request in zip(clients, requests, strict=True):
                client.sendall(request)
            return [exchange(client, b"") for client in clients]

        for first in range(0, count, len(clients)):
            names = [f"w{first + index}" for index in range(len(clients))]
            at_once(map(report, names, at_once(map(join, names))))
            # Faster, and the gateway's calls would time out and come again.
            time.sleep(0.2)
        is_accepted = comes_true(lambda: scene.metric("usher_workers", '"ready"') == count and scene.ticket())
        refusal = exchange(clients[0], join("last"))
        yield Trial("10,000 sidecars", is_accepted, refusal, "limit of 10000 workers", peak_of(gateway), CROWD_CAP)

    with Scene(CAP) as scene:
        replies, peaks = [], []
        for size in [count, count + 1]:
            scene.configure("".join(bare_worker(f"127.0.0.1:1/w{index}") for index in range(size)))
            start, command = time.monotonic(), [*scene.usher, "check", "usher.toml"]
            with subprocess.Popen(
                command, cwd=scene.folder, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
            ) as check:
                peaks.append(peak_until_exit(check.pid))
                replies.append(Reply(200, check.communicate()[1], time.monotonic() - start, check.returncode == 0))
        name = "10,000 bare workers, in `usher check`"
        yield Trial(name, replies[0].is_accepted, replies[1], "limit of 10000 workers", max(peaks))


def waiting() -> Trials:
    # Each needs a connection, and the gateway gives those 45% of its open files.
    files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    count = min(10_000, files // 20 * 9 - 100)
    name, setting = f"{count:,} waiting requests", ""
    if count < 10_000:
        name, setting = f"{name} (`limits.waiting`, since {files:,} open files hold no more)", f"waiting = {count}"
    with Scene(CROWD_CAP) as scene:
        # The one slot stays taken.
        worker = bare_worker(scene.engine("--step 1s"), "slots = 1")
        gateway = scene.gateway(f"max_queue_time = '10m'\n{worker}[limits]\n{setting}")
        scene.await_workers(1)
        request = post(COMPLETIONS, padded('{"model":"llm","stream":true,"max_tokens":1000,"prompt":"…"}', KIB))
        first, answered = scene.connect(gateway.address), select.poll()
        first.sendall(request)
        first.recv(1)
        for _ in range(count):
            client = scene.connect(gateway.address)
            client.sendall(request)
            answered.register(client, select.POLLIN)
        is_full = comes_true(lambda: scene.metric("usher_queue_depth") == count)
        refusal = exchange(scene.connect(gateway.address), request)
        is_accepted = is_full and not answered.poll(0)
        yield Trial(name, is_accepted, refusal, f"limit of {count} requests", peak_of(gateway), CROWD_CAP)


def comes_true(condition: Callable[[], object]) -> bool:
    with contextlib.suppress(TimeoutError):
        seconds_until(condition, 20, 0.5)
        return True
    return False


def judge(table: Table, trial: Trial) -> None:
    above, misses = trial.above, {"refused at the limit": not trial.is_accepted_at_limit, "died": trial.peak is None}
    if above.is_accepted:
        misses["not refused"] = True
    else:
        misses |= {"limit not named": trial.limit.encode() not in above.body, "slow": above.seconds >= 1}
    table.row(
        trial.name,
        "accepted" if trial.is_accepted_at_limit else "refused",
        "accepted" if above.is_accepted else "an error" if above.status == 200 else above.status,
        "–" if above.is_accepted else f"{above.seconds * 1e3:,.1f} ms",
        "–" if trial.peak is None else f"{trial.peak:.0f} MB",
        f"{trial.cap // MIB} MiB",
        misses=misses,
    )


def main() -> None:
    parts = {part.__name__: part for part in [body, route, nesting, cost, event, workers, waiting]}
    table = Table("limit", "at it", "just beyond", "refused in", "peak memory", "cap")
    for name in sys.argv[1:] or parts:
        for trial in parts[name]():
            judge(table, trial)
    sys.exit(table.missed)


if __name__ == "__main__":
    main()
