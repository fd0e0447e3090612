"""A pool under up to ten times its capacity, and 200 clients that stop reading. It takes five minutes.

cargo build --release && python3 benches/overload.py [flood|readers]

Goodput is the whole answers a second that reach a client who still waits. Like the other figures it is taken over the
last third of a run, when the queue has had time to fill. Its peak is the highest of all runs.
"""

import asyncio
import json
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

from common import resident_megabytes, seconds_until
from scene import COMPLETIONS, KEY, Scene, Table, bare_worker, chunk, post

ENGINES, SLOTS, TOKENS, STEP_MS = 2, 8, 20, 20
CAPACITY = ENGINES * SLOTS * 1000 / (TOKENS * STEP_MS)
READERS = 200


@dataclass(frozen=True)
class Case:
    load: float
    seconds: int
    gives_up_after: int | None = None
    setting: str = ""


# The runs of one list go side by side, each through both doors and on a pool of its own.
ROUNDS = [
    [Case(0.5, 24), Case(1, 24), Case(2, 24), Case(2, 24, 5)],
    # The queue grows for 30 s, and only then do its refusals begin to fill the endpoint's list of decisions.
    [Case(10, 90)],
    [Case(10, 45, 5)],
    [Case(10, 45, 5, "max_queue_time = '2s'")],
    [Case(10, 45, 5, "limits.waiting = 32")],
]


@dataclass
class Result:
    goodput: float
    gave_up: float
    # In milliseconds, sorted.
    answers: list[float]
    refusals: list[float]
    # The gateway's highest in each sixth of the run.
    megabytes: list[float]
    tester_is_behind: bool


def flood(case: Case, door: str) -> Result:
    with Scene() as scene:
        gateway = scene.gateway(case.setting.replace("limits.", "[limits]\n"))
        for _ in range(ENGINES):
            engine = scene.engine(f"--api openai --slots {SLOTS} --step {STEP_MS}ms --tokens-per-event 5")
            scene.sidecar(engine, f"--slots {SLOTS}")
        scene.await_workers(ENGINES)
        flags = f"--rate {case.load * CAPACITY} --duration {case.seconds}s --timeout {case.gives_up_after or 600}s"
        tester = scene.load(door, f"{flags} --input-tokens 100 --max-tokens {TOKENS} --cut-at-deadline --per-request r")
        start, megabytes = time.monotonic(), [0.0] * 6
        while (part := int((time.monotonic() - start) / case.seconds * 6)) < 6:
            megabytes[part] = max(megabytes[part], resident_megabytes(gateway.process.pid))
            time.sleep(0.25)
        tester.wait(30)
        requests = [json.loads(line) for line in (scene.folder / "r").read_text().splitlines()]
    on_time = sum(request["sent_s"] - request["due_s"] < 0.1 for request in requests)
    is_behind = on_time < 0.95 * case.load * CAPACITY * case.seconds

    window = case.seconds / 3
    answers, refusals, gave_up = [], [], 0
    for request in requests:
        if not 2 * window <= request["due_s"] + request["e2el_ms"] / 1e3 < case.seconds or request["outcome"] == "cut":
            continue
        if request["outcome"] == "completed":
            answers.append(request["e2el_ms"])
        elif request["outcome"] == "timeout":
            gave_up += 1
        else:
            refusals.append(request["service_ms"])
    return Result(len(answers) / window, gave_up / window, sorted(answers), sorted(refusals), megabytes, is_behind)


def percentile(times: list[float], percent: int) -> float:
    return times[len(times) * percent // 100]


def floods() -> bool:
    results: dict[tuple[Case, str], Result] = {}
    for cases in ROUNDS:
        runs = [(case, door) for case in cases for door in ["proxy", "tickets"]]
        with ThreadPoolExecutor(len(runs)) as threads:
            results.update(zip(runs, threads.map(lambda run: flood(*run), runs), strict=True))
    peak = max(result.goodput for result in results.values())

    figures = ["goodput", "of its peak", "give up", "answer p50", "refusal p50, p99", "MB in each sixth of the run"]
    table = Table("door", "load", "settings", "clients wait", *figures)
    for (case, door), result in sorted(results.items(), key=lambda item: item[0][1]):
        misses = {"the tester fell behind": True} if result.tester_is_behind else {}
        if case.load > 1:
            misses["goodput"] = result.goodput <= 0.9 * peak
        if case.load == 10:
            misses["refusals"] = bool(result.refusals) and percentile(result.refusals, 99) >= 50
            misses["memory"] = result.megabytes[-1] > 1.02 * result.megabytes[-2] + 1
        table.row(
            door,
            f"{case.load:g}×",
            f"`{case.setting}`" if case.setting else "default",
            f"{case.gives_up_after} s" if case.gives_up_after else "for ever",
            f"{result.goodput:.1f}/s",
            f"{result.goodput / peak:.0%}",
            f"{result.gave_up:.0f}/s",
            f"{percentile(result.answers, 50) / 1e3:.1f} s" if result.answers else "–",
            ", ".join(f"{percentile(result.refusals, p):,.1f}" for p in [50, 99]) + " ms" if result.refusals else "–",
            ", ".join(f"{size:.0f}" for size in result.megabytes),
            misses=misses,
        )
    return table.missed


class Firehose:
    """Endless streams, each written as fast as it is taken."""

    EVENT = b'data: {"id":"1","object":"text_completion","model":"mock","choices":[{"index":0,"text":" word"}]}\n\n'

    def __init__(self) -> None:
        self.open, self.written, self.last_write = 0, 0, time.monotonic()

    async def __call__(self, writer: asyncio.StreamWriter) -> None:
        # Otherwise megabytes for each stream would only lie in the kernel.
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 2**17)
        batch = chunk(self.EVENT) * 300
        self.open += 1
        try:
            while True:
                writer.write(batch)
                await writer.drain()
                self.written, self.last_write = self.written + len(batch), time.monotonic()
                await asyncio.sleep(0)
        finally:
            self.open -= 1


def stalled_readers(table: Table, name: str, has_sidecar: bool) -> None:
    with Scene() as scene:
        firehose = Firehose()
        engine = scene.mock_engine(firehose)
        gateway = scene.gateway("" if has_sidecar else bare_worker(engine))
        server = scene.sidecar(engine) if has_sidecar else gateway
        scene.await_workers(1)
        before = resident_megabytes(server.process.pid)
        body = json.dumps({"model": "llm", "prompt": "Go on", "stream": True, "max_tokens": 10**6}).encode()
        for _ in range(READERS):
            # With loopback's 64 KB segments, the kernel would take 4 MB for each client before it pushed back.
            client = scene.connect(server.address, (socket.IPPROTO_TCP, socket.TCP_MAXSEG, 1460))
            client.sendall(post(COMPLETIONS, body, scene.ticket()["signature"] if has_sidecar else KEY))
            if not client.recv(4096).startswith(b"HTTP/1.1 200"):
                raise RuntimeError("a stream was refused")
        seconds_until(lambda: time.monotonic() - firehose.last_write > 2, 60, 0.1)
        added = resident_megabytes(server.process.pid, peak=True) - before
        misses = {"memory": added >= 20, "streams were cut": firehose.open != READERS}
        table.row(name, firehose.open, f"{firehose.written / READERS / 1e3:,.0f} KB", f"{added:.1f} MB", misses=misses)


def readers() -> bool:
    table = Table(
        "clients stop reading from", "streams held", "written to each until the engine blocks", "memory added"
    )
    stalled_readers(table, "the gateway, with a bare engine", has_sidecar=False)
    stalled_readers(table, "a sidecar", has_sidecar=True)
    return table.missed


def main() -> None:
    parts, missed = {"flood": floods, "readers": readers}, False
    for name in sys.argv[1:] or parts:
        missed |= parts[name]()
        print()
    sys.exit(missed)


if __name__ == "__main__":
    main()
