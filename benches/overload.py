"""Puts a pool under up to ten times its capacity, and under clients that stop reading.

    cargo build --release && python3 benches/overload.py [flood|readers]

The part `flood` sends requests at a fixed rate, and `readers` opens streams that nobody
reads. Together they take five minutes. Goodput is the number of whole answers a second
that reach a client who is still waiting, and its peak is the highest of all runs. A
flood's figures, except for memory, are taken over the last third of its run, when the
queue has had time to fill.
"""

import asyncio
import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from harness.client import chunk, connect, raw_post
from harness.gateway import API_KEY
from harness.mock_engine import mock_engine
from harness.processes import Server
from harness.procfs import peak_resident_megabytes, resident_megabytes
from harness.tables import TargetTable
from harness.testbed import Testbed, bare_engine_table
from harness.wait import eventually

ENGINE_COUNT = 2
SLOTS = 8
OUTPUT_TOKENS = 20
TOKEN_MS = 20
# The requests a second that the pool can serve.
CAPACITY = ENGINE_COUNT * SLOTS * 1000 / (OUTPUT_TOKENS * TOKEN_MS)
# A run is split into this many periods, and the gateway's memory is given for each.
MEMORY_PERIODS = 6
STALLED_READERS = 200

# The targets. Goodput has to hold at any load above capacity. The time of a refusal and
# the growth of memory are judged only at ten times capacity.
MIN_SHARE_OF_PEAK_GOODPUT = 0.9
MAX_REFUSAL_P99_MS = 50
# Memory in a run's last period may be this multiple of the period before, plus 1 MB.
MAX_MEMORY_GROWTH_FACTOR = 1.02
# The memory that all the stalled readers together may add.
MAX_MEGABYTES_FOR_READERS = 20
# A run misses its targets unless the load tester sent this share of the planned
# requests within ON_TIME_SECONDS of when they were due.
MIN_SHARE_ON_TIME = 0.95
ON_TIME_SECONDS = 0.1


@dataclass(frozen=True)
class Case:
    # The rate of requests, as a multiple of the pool's capacity.
    load: float
    seconds: int
    # The seconds after which a client gives up. With None, clients wait for ever.
    client_timeout: int | None = None
    # One line of config: a key of the endpoint, or a key that starts with `limits.`.
    setting: str = ""


# The cases of one batch run side by side. Each runs twice, through the proxy and
# through the ticket flow, and each run has a pool of its own.
BATCHES = [
    [Case(0.5, 24), Case(1, 24), Case(2, 24), Case(2, 24, client_timeout=5)],
    # This case is long because the queue grows for 30 s. Only then do its refusals
    # begin to fill the gateway's list of recent routing decisions, which takes memory
    # too.
    [Case(10, 90)],
    [Case(10, 45, client_timeout=5)],
    [Case(10, 45, client_timeout=5, setting="max_queue_time = '2s'")],
    [Case(10, 45, client_timeout=5, setting="limits.waiting = 32")],
]
FLOWS = ["proxy", "tickets"]


@dataclass
class Result:
    # The gateway's highest memory in each period of the run.
    megabytes: list[float]
    tester_fell_behind: bool
    goodput: float = 0
    timeouts_per_second: float = 0
    # The time of each whole answer, from when its request was due.
    answer_ms: list[float] = field(default_factory=list)
    # The time of each failure other than a timeout, from when its request was sent.
    refusal_ms: list[float] = field(default_factory=list)


def run_flood(case: Case, flow: str) -> Result:
    engine_flags = f"""
        --api openai --slots {SLOTS} --step {TOKEN_MS}ms --tokens-per-event 5
        --per-request 0 --per-prefill-token 0 --cache-tokens 0
    """
    load_flags = f"""
        --rate {case.load * CAPACITY} --duration {case.seconds}s --cut-at-deadline
        --timeout {case.client_timeout or 600}s --threads 1
        --input-tokens 100 --max-tokens {OUTPUT_TOKENS} --per-request requests.jsonl
    """
    with Testbed() as testbed:
        testbed.write_config(case.setting.replace("limits.", "[limits]\n"))
        gateway = testbed.start_gateway()
        for _ in range(ENGINE_COUNT):
            engine = testbed.start_engine(*engine_flags.split())
            testbed.start_sidecar(gateway.url, engine.url, "--slots", SLOTS)
        gateway.wait_for_workers(ENGINE_COUNT)
        target = gateway.proxy_flags() if flow == "proxy" else gateway.ticket_flags()
        tester = testbed.start_load(*target, *load_flags.split())
        megabytes = watch_memory(gateway, case.seconds)
        tester.wait(30)
        lines = (testbed.folder / "requests.jsonl").read_text().splitlines()
    return summarize(case, [json.loads(line) for line in lines], megabytes)


def watch_memory(server: Server, seconds: int) -> list[float]:
    """Returns the server's highest memory in each period of the next `seconds`."""
    start = time.monotonic()
    highest = [0.0] * MEMORY_PERIODS
    while (elapsed := time.monotonic() - start) < seconds:
        period = int(elapsed / seconds * MEMORY_PERIODS)
        highest[period] = max(highest[period], resident_megabytes(server.process.pid))
        time.sleep(0.25)
    return highest


def summarize(case: Case, requests: list[Any], megabytes: list[float]) -> Result:
    """Returns the figures for a run, from the load tester's line for each request."""
    on_time = sum(
        request["sent_s"] - request["due_s"] < ON_TIME_SECONDS for request in requests
    )
    planned = case.load * CAPACITY * case.seconds
    result = Result(megabytes, tester_fell_behind=on_time < MIN_SHARE_ON_TIME * planned)

    third = case.seconds / 3
    timeouts = 0
    for request in requests:
        ended_at = request["due_s"] + request["e2el_ms"] / 1e3
        # A "cut" request is one that the tester dropped at the end of the run.
        if not 2 * third <= ended_at < case.seconds or request["outcome"] == "cut":
            continue
        if request["outcome"] == "completed":
            result.answer_ms.append(request["e2el_ms"])
        elif request["outcome"] == "timeout":
            timeouts += 1
        else:
            result.refusal_ms.append(request["service_ms"])
    result.goodput = len(result.answer_ms) / third
    result.timeouts_per_second = timeouts / third
    return result


def percentile(values: list[float], percent: int) -> float:
    return sorted(values)[len(values) * percent // 100]


def flood_misses(case: Case, result: Result, peak_goodput: float) -> dict[str, bool]:
    """Returns whether the run missed each target that applies to it."""
    misses = {}
    if result.tester_fell_behind:
        misses["the tester fell behind"] = True
    if case.load > 1:
        misses["goodput"] = result.goodput <= MIN_SHARE_OF_PEAK_GOODPUT * peak_goodput
    if case.load == 10:
        refusal_p99 = percentile(result.refusal_ms, 99) if result.refusal_ms else 0
        misses["refusals"] = refusal_p99 >= MAX_REFUSAL_P99_MS
        *_, before_last, last = result.megabytes
        misses["memory"] = last > MAX_MEMORY_GROWTH_FACTOR * before_last + 1
    return misses


def flood_cells(case: Case, result: Result, peak_goodput: float) -> list[str]:
    answers = "–"
    if result.answer_ms:
        answers = f"{percentile(result.answer_ms, 50) / 1e3:.1f} s"
    refusals = "–"
    if result.refusal_ms:
        p50 = percentile(result.refusal_ms, 50)
        p99 = percentile(result.refusal_ms, 99)
        refusals = f"{p50:,.1f}, {p99:,.1f} ms"
    return [
        f"{case.load:g}×",
        f"`{case.setting}`" if case.setting else "default",
        f"{case.client_timeout} s" if case.client_timeout else "for ever",
        f"{result.goodput:.1f}/s",
        f"{result.goodput / peak_goodput:.0%}",
        f"{result.timeouts_per_second:.0f}/s",
        answers,
        refusals,
        ", ".join(f"{megabytes:.0f}" for megabytes in result.megabytes),
    ]


def floods() -> TargetTable:
    runs = {}
    for cases in BATCHES:
        with ThreadPoolExecutor(len(cases) * len(FLOWS)) as threads:
            for case in cases:
                for flow in FLOWS:
                    runs[case, flow] = threads.submit(run_flood, case, flow)
    peak_goodput = max(run.result().goodput for run in runs.values())

    table = TargetTable(
        *["flow", "load", "settings", "clients wait"],
        *["goodput", "of its peak", "give up", "answer p50", "refusal p50, p99"],
        "MB in each sixth of the run",
    )
    for flow in FLOWS:
        for cases in BATCHES:
            for case in cases:
                result = runs[case, flow].result()
                cells = flood_cells(case, result, peak_goodput)
                misses = flood_misses(case, result, peak_goodput)
                table.print_row(flow, *cells, misses=misses)
    return table


class EndlessStreams:
    """Writes a mock engine's streams, which never end, as fast as they are read."""

    EVENT = (
        b'data: {"id":"1","object":"text_completion","model":"mock",'
        b'"choices":[{"index":0,"text":" word"}]}\n\n'
    )

    def __init__(self) -> None:
        self.open_streams = 0
        self.bytes_written = 0
        self.last_write_at = time.monotonic()

    async def write(self, writer: asyncio.StreamWriter) -> None:
        # With the default buffer, the kernel would hold megabytes of each stream.
        connection = writer.get_extra_info("socket")
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**17)
        batch = chunk(self.EVENT) * 300
        self.open_streams += 1
        try:
            while True:
                writer.write(batch)
                await writer.drain()
                self.bytes_written += len(batch)
                self.last_write_at = time.monotonic()
                # This gives the other streams a turn.
                await asyncio.sleep(0)
        finally:
            self.open_streams -= 1

    def are_all_blocked(self) -> bool:
        return time.monotonic() - self.last_write_at > 2


def measure_stalled_readers(table: TargetTable, name: str, has_sidecar: bool) -> None:
    """Opens streams that nobody reads, and prints the memory that they cost usher."""
    request = {"model": "llm", "prompt": "Go on", "stream": True, "max_tokens": 10**6}
    body = json.dumps(request).encode()
    # With loopback's 64 KB segments, the kernel would take 4 MB for each client before
    # it pushed back. These segments have Ethernet's size.
    small_segments = (socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460)
    streams = EndlessStreams()
    with Testbed() as testbed:
        engine_url = testbed.enter_context(mock_engine(streams.write))
        testbed.write_config("" if has_sidecar else bare_engine_table(engine_url))
        gateway = testbed.start_gateway()
        server: Server = gateway
        if has_sidecar:
            server = testbed.start_sidecar(gateway.url, engine_url)
        gateway.wait_for_workers(1)

        megabytes_before = resident_megabytes(server.process.pid)
        for _ in range(STALLED_READERS):
            client = testbed.enter_context(connect(server.address, small_segments))
            key = gateway.ticket()["signature"] if has_sidecar else API_KEY
            client.sendall(raw_post("/v1/completions", body, key))
            if not client.recv(4096).startswith(b"HTTP/1.1 200"):
                raise RuntimeError("a stream was refused")
        eventually(streams.are_all_blocked, timeout=60, interval=0.1)
        added = peak_resident_megabytes(server.process.pid) - megabytes_before

        table.print_row(
            name,
            streams.open_streams,
            f"{streams.bytes_written / STALLED_READERS / 1e3:,.0f} KB",
            f"{added:.1f} MB",
            misses={
                "memory": added >= MAX_MEGABYTES_FOR_READERS,
                "streams were cut": streams.open_streams != STALLED_READERS,
            },
        )


def stalled_readers() -> TargetTable:
    table = TargetTable(
        "clients stop reading from",
        "streams held",
        "written to each until the engine blocks",
        "memory added",
    )
    measure_stalled_readers(table, "the gateway, with a bare engine", has_sidecar=False)
    measure_stalled_readers(table, "a sidecar", has_sidecar=True)
    return table


def main() -> None:
    parts = {"flood": floods, "readers": stalled_readers}
    tables = []
    for name in sys.argv[1:] or parts:
        tables.append(parts[name]())
        print()
    if any(table.has_missed for table in tables):
        sys.exit(1)


if __name__ == "__main__":
    main()
