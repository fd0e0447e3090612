"""A gateway with workers to put under strain, and a table of verdicts. For overload.py, soak.py and limits.py."""

import asyncio
import contextlib
import json
import re
import resource
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from common import LOOPBACK, USHER, Process, call, free_address, heading, row, running, seconds_until

KEY = "key"
COMPLETIONS = "/v1/completions"
LAST_CHUNK = b"0\r\n\r\n"
Stream = Callable[[asyncio.StreamWriter], Awaitable[None]]

# So that a script which is told to stop still ends its processes.
signal.signal(signal.SIGTERM, signal.default_int_handler)
# A busy mock engine would otherwise hold up each of the script's own calls for 5 ms.
sys.setswitchinterval(1e-4)


class Table:
    """Its last column says whether a row met its target."""

    def __init__(self, *names: str) -> None:
        self.missed = False
        heading(*names, "target")

    def row(self, *cells: object, misses: dict[str, bool]) -> None:
        names = [name for name, is_missed in misses.items() if is_missed]
        self.missed |= bool(names)
        row(*cells, f"MISSED: {', '.join(names)}" if names else "met" if misses else "–")


@dataclass
class Server:
    address: str
    process: Process


class Scene(contextlib.ExitStack):
    """Everything that it starts ends with it. The endpoint is `llm`."""

    def __init__(self, memory_cap: int | None = None) -> None:
        super().__init__()
        files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (files, files))
        self.usher = [*(["prlimit", f"--data={memory_cap}"] if memory_cap else []), str(Path(USHER).resolve())]
        self.folder = Path(self.enter_context(tempfile.TemporaryDirectory()))
        self.address, self.admin = free_address(), free_address()

    def __enter__(self) -> Self:
        return self

    def start(self, command: str, owner: contextlib.ExitStack | None = None) -> Process:
        return (owner or self).enter_context(running(*self.usher, *command.split(), folder=str(self.folder)))

    def configure(self, endpoint: str) -> None:
        """`endpoint` goes on from the endpoint's name, and may open further tables."""
        key = f"[[keys]]\nname = 'app'\nsecret = '{KEY}'\n"
        (self.folder / "usher.toml").write_text(f"{key}[[endpoints]]\nname = 'llm'\njoin_token = 't'\n{endpoint}")

    def gateway(self, endpoint: str = "") -> Server:
        self.configure(endpoint)
        process = self.start(f"serve --listen {self.address} --admin-listen {self.admin}")
        seconds_until(self.metrics, 20, 0.02)
        return Server(self.address, process)

    def engine(self, flags: str) -> str:
        address = free_address()
        self.start(f"engine --listen {address} --per-request 0 --per-prefill-token 0 --cache-tokens 0 {flags}")
        seconds_until(lambda: call(f"http://{address}/health"), 20, 0.02)
        return address

    def sidecar(self, engine: str, flags: str = "", owner: contextlib.ExitStack | None = None) -> Server:
        address = free_address()
        joining = f"--gateway {self.address} --endpoint llm --join-token t"
        return Server(address, self.start(f"worker {joining} --listen {address} --engine {engine} {flags}", owner))

    def load(self, door: str, flags: str, endpoint: str = "llm", owner: contextlib.ExitStack | None = None) -> Process:
        place = {
            "proxy": f"--url {self.address} --backend openai --model {endpoint}",
            "tickets": f"--gateway {self.address} --endpoint {endpoint}",
        }
        return self.start(f"load {place[door]} --api-key {KEY} --threads 1 {flags}", owner)

    def ticket(self) -> Any:
        return call(f"http://{self.address}/route/", {"endpoint": "llm"}, KEY)

    def workers(self) -> list[Any]:
        endpoints = call(f"http://{self.admin}/api/status")["endpoints"]
        return [worker for endpoint in endpoints for worker in endpoint["workers"]]

    def await_workers(self, count: int) -> None:
        seconds_until(lambda: [worker["state"] for worker in self.workers()] == ["ready"] * count, 30, 0.05)

    def metrics(self) -> dict[str, float]:
        with LOOPBACK.open(f"http://{self.admin}/metrics", timeout=60) as reply:
            lines = [line.rsplit(" ", 1) for line in reply.read().decode().splitlines() if line[:1].isalpha()]
        return {series: float(value) for series, value in lines}

    def metric(self, name: str, label: str = "") -> float:
        """The sum of its series that have this label."""
        return sum(
            value for series, value in self.metrics().items() if series.split("{")[0] == name and label in series
        )

    def mock_engine(self, stream: Stream) -> str:
        """Answers every POST with an event stream, and anything else with a list of one model."""

        async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
            with contextlib.closing(writer), contextlib.suppress(OSError, EOFError, asyncio.CancelledError):
                while True:
                    head = (await reader.readuntil(b"\r\n\r\n")).decode()
                    length = re.search(r"(?i)content-length: (\d+)", head)
                    await reader.readexactly(int(length[1]) if length else 0)
                    if head.startswith("POST"):
                        writer.write(b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\n")
                        writer.write(b"transfer-encoding: chunked\r\n\r\n")
                        await stream(writer)
                        writer.write(chunk(b"data: [DONE]\n\n") + LAST_CHUNK)
                    else:
                        body = json.dumps({"data": [{"id": "mock"}]})
                        writer.write(f"HTTP/1.1 200 OK\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode())

        async def serve() -> None:
            async with await asyncio.start_server(converse, sock=listener, backlog=4096):
                await asyncio.to_thread(over.wait)

        listener, over = socket.create_server(("127.0.0.1", 0), backlog=4096), threading.Event()
        thread = threading.Thread(target=asyncio.run, args=[serve()])
        thread.start()
        self.callback(thread.join)
        self.callback(over.set)
        return f"127.0.0.1:{listener.getsockname()[1]}"

    def connect(self, address: str, *options: tuple[int, int, int]) -> socket.socket:
        client = self.enter_context(socket.socket())
        for option in options:
            client.setsockopt(*option)
        client.settimeout(60)
        client.connect(("127.0.0.1", int(address.split(":")[1])))
        return client


def bare_worker(address: str, settings: str = "") -> str:
    return f"[[endpoints.workers]]\nurl = 'http://{address}'\n{settings}\n"


def chunk(data: bytes) -> bytes:
    return b"%x\r\n%s\r\n" % (len(data), data)


def post(path: str, body: bytes, bearer: str = KEY, chunked: bool = False) -> bytes:
    head = f"POST {path} HTTP/1.1\r\nhost: 127.0.0.1\r\nauthorization: Bearer {bearer}\r\n"
    if not chunked:
        return f"{head}content-length: {len(body)}\r\n\r\n".encode() + body
    pieces = (chunk(body[start : start + 2**14]) for start in range(0, len(body), 2**14))
    return b"".join([f"{head}transfer-encoding: chunked\r\n\r\n".encode(), *pieces, LAST_CHUNK])
