"""Times how soon a pool reacts to clients that leave and to processes that fail.

    cargo build --release && python3 benches/reactions.py

The pool has default settings, and one simulated engine behind a sidecar.

The ledger, which a row of the table names, is the gateway's count of open requests.
"""

import json
import random
import signal
import statistics
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from harness.client import call, connect, raw_post
from harness.gateway import QUICK_START_FLAGS, Gateway
from harness.processes import Server
from harness.tables import print_heading, print_row
from harness.testbed import Testbed
from harness.wait import seconds_until

ROUNDS = 5

# Each timing is a description and a number of seconds.
Timings = Iterator[tuple[str, float]]


def pause_at_random() -> None:
    """Sleeps so that the next event falls anywhere between two probes or reports."""
    time.sleep(random.uniform(1, 2))


def seconds_until_state(gateway: Gateway, state: str) -> float:
    return seconds_until(lambda: gateway.worker_values("state") == [state])


def client_leaves(
    gateway: Gateway, sidecar: Server, engine: Server, path: str
) -> Timings:
    body = {**gateway.ticket(), "inputs": "Hi", "parameters": {"max_new_tokens": 9999}}
    with connect(sidecar.address) as client:
        client.sendall(raw_post(path, json.dumps(body).encode()))
        time.sleep(0.3)
    until_stopped = seconds_until(lambda: call(f"{engine.url}/sim/stats")["open"] == 0)
    until_freed = seconds_until(lambda: not any(gateway.worker_values("in_flight")))
    yield "a client leaves, until the engine stops", until_stopped
    yield "a client leaves, until the ledger reads 0", until_stopped + until_freed


def freeze_and_wake(gateway: Gateway, name: str, server: Server) -> Timings:
    pause_at_random()
    server.process.send_signal(signal.SIGSTOP)
    seconds = seconds_until_state(gateway, "unhealthy")
    yield f"{name} freezes, until it gets no tickets", seconds

    server.process.send_signal(signal.SIGCONT)
    seconds = seconds_until_state(gateway, "ready")
    yield f"{name} wakes, until it gets tickets", seconds


def one_round() -> Timings:
    with Testbed() as testbed:
        gateway = testbed.start_gateway(*QUICK_START_FLAGS)
        engine = testbed.new_engine("--api", "openai")
        sidecar = testbed.start_sidecar(gateway.url, engine.url)

        pause_at_random()
        engine.start()
        seconds = seconds_until_state(gateway, "ready")
        yield "an engine starts, until it gets tickets", seconds

        yield from client_leaves(gateway, sidecar, engine, "/generate")
        yield from client_leaves(gateway, sidecar, engine, "/generate_stream")
        yield from freeze_and_wake(gateway, "an engine", engine)
        yield from freeze_and_wake(gateway, "a sidecar", sidecar)

        pause_at_random()
        engine.process.kill_group()
        seconds = seconds_until_state(gateway, "unhealthy")
        yield "an engine is killed, until it gets no tickets", seconds


def main() -> None:
    milliseconds = defaultdict(list)
    for _ in range(ROUNDS):
        for name, seconds in one_round():
            milliseconds[name].append(seconds * 1e3)
    print_heading("from when", "median", "worst")
    for name, times in milliseconds.items():
        print_row(name, f"{statistics.median(times):,.0f} ms", f"{max(times):,.0f} ms")


if __name__ == "__main__":
    main()
