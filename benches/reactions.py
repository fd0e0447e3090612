"""How quickly a pool with default settings reacts to clients that leave and parts that fail. The engine is simulated.

cargo build --release && python3 benches/reactions.py
"""

import json
import random
import signal
import socket
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from common import USHER, call, free_address, heading, row, running, seconds_until

ROUNDS = 5


def one_round() -> Iterator[tuple[str, float]]:
    gateway, admin, engine, listen = (free_address() for _ in range(4))
    secrets = "--endpoint llm --join-token t"

    def worker() -> Any:
        return (call(f"http://{admin}/api/status")["endpoints"][0]["workers"] or [defaultdict(str)])[0]

    def until_state(state: str) -> float:
        return seconds_until(lambda: worker()["state"] == state)

    def out_of_step() -> None:
        time.sleep(random.uniform(1, 2))

    with (
        tempfile.TemporaryDirectory() as folder,
        running(
            USHER, *f"serve --listen {gateway} --admin-listen {admin} --api-key k {secrets}".split(), folder=folder
        ),
        running(USHER, *f"worker --gateway {gateway} --engine {engine} --listen {listen} {secrets}".split()) as sidecar,
    ):
        out_of_step()
        with running(USHER, "engine", "--listen", engine, "--api", "openai") as simulated:
            yield "an engine starts, until it gets tickets", until_state("ready")
            for route in ["/generate", "/generate_stream"]:
                ticket = call(f"http://{gateway}/route/", {"endpoint": "llm", "api_key": "k"})
                body = json.dumps({**ticket, "inputs": "Hi", "parameters": {"max_new_tokens": 9999}})
                with socket.create_connection(("127.0.0.1", int(listen.split(":")[1]))) as client:
                    client.sendall(
                        f"POST {route} HTTP/1.1\r\nhost: x\r\ncontent-length: {len(body)}\r\n\r\n{body}".encode()
                    )
                    time.sleep(0.3)
                aborted = seconds_until(lambda: call(f"http://{engine}/sim/stats")["open"] == 0)
                yield "a client leaves, until the engine stops", aborted
                yield (
                    "a client leaves, until the ledger reads 0",
                    aborted + seconds_until(lambda: not worker()["in_flight"]),
                )
            for name, process in [("an engine", simulated), ("a sidecar", sidecar)]:
                out_of_step()
                process.send_signal(signal.SIGSTOP)
                yield f"{name} freezes, until it gets no tickets", until_state("unhealthy")
                process.send_signal(signal.SIGCONT)
                yield f"{name} wakes, until it gets tickets", until_state("ready")
            out_of_step()
        yield "an engine is killed, until it gets no tickets", until_state("unhealthy")


def main() -> None:
    times = defaultdict(list)
    for _ in range(ROUNDS):
        for name, seconds in one_round():
            times[name].append(seconds * 1e3)
    heading("from when", "median", "worst")
    for name, values in times.items():
        row(name, f"{statistics.median(values):,.0f} ms", f"{max(values):,.0f} ms")


if __name__ == "__main__":
    main()
