"""Counts the streams that end whole while workers are killed, beside nginx and smg.

    cargo build --release && python3 benches/lost_workers.py [MINUTES]

The three routers stand in front of the same simulated engines at the same time. Once a
minute a quarter of the engines are killed, and they come back 20 s later. The script
needs nginx, and installs smg from PyPI.
"""

import http.client
import json
import random
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import peers
from harness.gateway import API_KEY
from harness.ports import free_address
from harness.processes import Server
from harness.programs import USHER
from harness.tables import print_heading, print_row
from harness.testbed import Testbed, bare_engine_table
from peers import MODEL, Router

ENGINES = 8
ENGINE_FLAGS = ["--slots", "64", "--per-request", "0ms", "--step", "50ms"]
DOWN_SECONDS = 20
CLIENTS_PER_ROUTER = 32
# A stream takes 15 s. Each client starts one this often, even after a failure.
OUTPUT_TOKENS = 300
SECONDS_BETWEEN_STREAMS = 16


def usher(address: str, engines: list[str], folder: Path) -> list[str]:
    """Returns usher's command. The simulated engine continues a chat as vLLM does."""
    workers = "".join(bare_engine_table(f"http://{engine}") for engine in engines)
    (folder / "usher.toml").write_text(f"""
        keys = [{{ name = "app", secret = "{API_KEY}" }}]
        [[endpoints]]
        name = "{MODEL}"
        backend = "vllm"
        {workers}""")
    addresses = ["--listen", address, "--admin-listen", free_address()]
    return [USHER, "serve", "--config", "usher.toml", *addresses]


ROUTERS: dict[str, Router] = {
    "usher": usher,
    # Both of these are set to notice a dead engine soon, and to send its requests on.
    "smg": peers.smg("power_of_two", "--health-check-interval-secs", "1"),
    "nginx": peers.nginx("least_conn;", "proxy_next_upstream error non_idempotent;"),
}


def read_stream(address: str) -> str | None:
    """Returns a streamed answer's text, or None unless the stream ends as it should."""
    body = {
        "model": MODEL,
        "messages": [{"role": "user", "content": f"Tell story {random.random()}"}],
        "max_tokens": OUTPUT_TOKENS,
        "stream": True,
    }
    headers = {"authorization": f"Bearer {API_KEY}", "content-type": "application/json"}
    connection = http.client.HTTPConnection(address, timeout=60)
    try:
        connection.request("POST", "/v1/chat/completions", json.dumps(body), headers)
        lines = connection.getresponse().read().decode().splitlines()
    except (OSError, http.client.HTTPException):
        return None
    finally:
        connection.close()
    data = [line.removeprefix("data: ") for line in lines if line.startswith("data: ")]
    if data[-1:] != ["[DONE]"]:
        return None
    choices = [
        choice for one in data[:-1] for choice in json.loads(one).get("choices", [])
    ]
    return "".join(choice["delta"].get("content") or "" for choice in choices)


def run_client(
    address: str, expected: str, first_at: float, end_at: float
) -> list[bool]:
    """Sends streams on a fixed schedule, and returns whether each was whole."""
    results = []
    start_at = first_at
    while start_at < end_at:
        time.sleep(max(0.0, start_at - time.monotonic()))
        results.append(read_stream(address) == expected)
        start_at += SECONDS_BETWEEN_STREAMS
    return results


def kill_each_minute(engines: list[Server], began_at: float, minutes: int) -> None:
    chooser = random.Random(1)
    for minute in range(minutes):
        time.sleep(max(0.0, began_at + 60 * minute + 30 - time.monotonic()))
        victims = chooser.sample(engines, len(engines) // 4)
        for engine in victims:
            engine.process.kill_group()
        time.sleep(DOWN_SECONDS)
        for engine in victims:
            engine.start()


def main() -> None:
    minutes = int(sys.argv[1]) if len(sys.argv) > 1 else 10
    with Testbed() as testbed:
        engines = [testbed.start_engine(*ENGINE_FLAGS) for _ in range(ENGINES)]
        addresses = [engine.address for engine in engines]
        routers = {
            name: peers.start(router, addresses, testbed)
            for name, router in ROUTERS.items()
        }
        for router in routers.values():
            peers.wait_until_serving(router)
        expected = read_stream(addresses[0])
        assert expected

        began_at = time.monotonic()
        end_at = began_at + 60 * minutes
        gap = SECONDS_BETWEEN_STREAMS / CLIENTS_PER_ROUTER
        with ThreadPoolExecutor(len(routers) * CLIENTS_PER_ROUTER) as threads:
            clients = {
                name: [
                    threads.submit(
                        run_client, router.address, expected, began_at + gap * n, end_at
                    )
                    for n in range(CLIENTS_PER_ROUTER)
                ]
                for name, router in routers.items()
            }
            kill_each_minute(engines, began_at, minutes)

    print_heading("router", "streams", "not whole", "share whole")
    for name, futures in clients.items():
        counts = Counter(is_whole for future in futures for is_whole in future.result())
        print_row(
            name, counts.total(), counts[False], f"{counts[True] / counts.total():.1%}"
        )


if __name__ == "__main__":
    main()
