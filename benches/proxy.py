"""How the proxy behaves in time, with default settings: what it adds to a stream, a hang, a kill and a flood.

cargo build --release && python3 benches/proxy.py

The engines are simulated, each behind a sidecar.
"""

import contextlib
import json
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import LOOPBACK, USHER, Process, call, free_address, heading, row, running, seconds_until

Figures = Iterator[tuple[str, str]]


@dataclass
class Pool:
    url: str
    admin: str
    engines: list[str]
    processes: list[Process]

    def workers(self) -> Any:
        return call(f"http://{self.admin}/api/status")["endpoints"][0]["workers"]

    def load(self, flags: str, key: str = "light") -> Any:
        with tempfile.TemporaryDirectory() as folder:
            command = f"load --url {self.url} --api-key {key} --backend openai-chat --json r.json {flags}"
            subprocess.run([USHER, *command.split()], cwd=folder, capture_output=True, check=False, timeout=300)
            return json.loads(Path(folder, "r.json").read_text())["stages"][0]


@contextlib.contextmanager
def pool_of(size: int, engine_flags: str = "") -> Iterator[Pool]:
    pool = Pool(free_address(), free_address(), [free_address() for _ in range(size)], [])
    keys = "".join(f"[[keys]]\nname = '{name}'\nsecret = '{name}'\n" for name in ["light", "flood"])
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        Path(folder, "usher.toml").write_text(f"{keys}[[endpoints]]\nname = 'llm'\njoin_token = 't'\n")
        stack.enter_context(running(USHER, "serve", "--listen", pool.url, "--admin-listen", pool.admin, folder=folder))
        for engine in pool.engines:
            pool.processes.append(
                stack.enter_context(running(USHER, "engine", "--listen", engine, *engine_flags.split()))
            )
            flags = f"--gateway {pool.url} --endpoint llm --join-token t --listen 127.0.0.1:0 --engine {engine}"
            stack.enter_context(running(USHER, "worker", *flags.split()))
        seconds_until(lambda: [worker["state"] for worker in pool.workers()] == ["ready"] * size)
        yield pool


def steady_stream() -> Figures:
    with pool_of(1, "--first-token-delay 175ms --step 25ms --per-request 0 --per-prefill-token 0") as pool:
        stage = pool.load("--requests 20 --concurrency 1 --max-tokens 50")
        times = ", ".join(f"{stage[f'median_{name}_ms']:,.1f}" for name in ["ttft", "itl", "e2el"])
        yield (
            "first token, gap and last token of a stream that the engine writes at 200, 25 and 1,425 ms",
            f"{times} ms",
        )
        time.sleep(0.1)
        page = LOOPBACK.open(f"http://{pool.admin}/metrics").read().decode().splitlines()
        total = next(line for line in page if line.startswith("usher_time_to_first_token_seconds_sum"))
        yield "the gateway's own figure for that first token", f"{float(total.split()[-1]) / 20 * 1e3:.1f} ms"

        body = json.dumps({"messages": [], "max_tokens": 9999})
        head = f"POST /v1/chat/completions HTTP/1.1\r\nhost: x\r\nx-api-key: light\r\ncontent-length: {len(body)}"
        with socket.create_connection(("127.0.0.1", int(pool.url.split(":")[1]))) as client:
            client.sendall(f"{head}\r\n\r\n{body}".encode())
            time.sleep(0.5)
        stopped = seconds_until(lambda: call(f"http://{pool.engines[0]}/sim/stats")["open"] == 0)
        yield "a client leaves, until the engine stops", f"{stopped * 1e3:.0f} ms"


def hang() -> Figures:
    with pool_of(3) as pool:
        pool.load("--requests 30 --concurrency 6")
        call(f"http://{pool.engines[0]}/sim/faults", {"hang": True})
        stage = pool.load("--rate 10 --duration 25s")
        worst = max(stage["latencies"])
        yield (
            "one of three engines hangs behind its probe: failed requests, and the slowest",
            f"{stage['failed']}, {worst:.1f} s",
        )


def long_prefill() -> Figures:
    with pool_of(2) as pool:
        pool.load("--requests 20 --concurrency 4")
        stage = pool.load("--requests 1 --input-tokens 160000 --max-tokens 2")
        attempts = sum(call(f"http://{engine}/sim/stats")["received"] for engine in pool.engines) - 20
        yield (
            f"a prompt that takes {stage['mean_ttft_ms'] / 1e3:.0f} s to read: failures, and attempts",
            f"{stage['failed']}, {attempts}",
        )


def kill() -> Figures:
    with pool_of(3) as pool, ThreadPoolExecutor() as threads:
        run = threads.submit(pool.load, "--rate 10 --duration 20s --max-tokens 100")
        time.sleep(10)
        open_then = call(f"http://{pool.engines[0]}/sim/stats")["open"]
        pool.processes[0].send_signal(signal.SIGKILL)
        stage = run.result()
        yield (
            "one of three engines is killed: its open streams, and the failures among 200",
            f"{open_then}, {stage['failed']}",
        )


def flood() -> Figures:
    light = "--rate 2 --arrivals poisson --duration 30s --max-tokens 100"
    with pool_of(3) as pool, ThreadPoolExecutor() as threads:
        alone = pool.load(light)
        run = threads.submit(
            pool.load, "--concurrency 400 --duration 38s --max-tokens lognormal:4.6,0.5 --cut-at-deadline", "flood"
        )
        time.sleep(5)
        beside = pool.load(light)
        figures = f"{alone['p95_ttft_ms']:,.0f}, {beside['p95_ttft_ms']:,.0f}, {run.result()['p95_ttft_ms']:,.0f} ms"
        yield "p95 TTFT of a light key alone, beside 400 clients of another key on 48 slots, and of those", figures
        yield "one of its requests on the idle pool", f"{alone['mean_e2el_ms']:,.0f} ms"


def main() -> None:
    heading("what", "measured")
    for scenario in [steady_stream, hang, long_prefill, kill, flood]:
        for name, figure in scenario():
            row(name, figure)


if __name__ == "__main__":
    main()
