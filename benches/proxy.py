"""Times the proxy on a steady stream, a hang, a long prompt, a kill and a flood.

    cargo build --release && python3 benches/proxy.py

The gateway has default settings. The engines are simulated, and each has a sidecar.
"""

import contextlib
import json
import sys
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

from harness.client import call, connect, raw_post
from harness.gateway import Gateway
from harness.processes import Server
from harness.tables import print_heading, print_row
from harness.testbed import JOINABLE_ENDPOINT, Testbed
from harness.wait import seconds_until

# The queue is fair between API keys, so the flood has a key of its own.
LIGHT_KEY = "light"
FLOOD_KEY = "flood"
CONFIG = f"""
    keys = [
        {{ name = "light", secret = "{LIGHT_KEY}" }},
        {{ name = "flood", secret = "{FLOOD_KEY}" }},
    ]
    [[endpoints]]
    {JOINABLE_ENDPOINT}
"""


@dataclass
class Pool:
    testbed: Testbed
    gateway: Gateway
    engines: list[Server]

    def run_load(self, flags: str, key: str = LIGHT_KEY) -> Any:
        """Runs `usher load` through the proxy, and returns its results."""
        target = f"--url {self.gateway.url} --api-key {key} --backend openai-chat"
        arguments = f"{target} {flags}".split()
        return self.testbed.run_load(*arguments, check=False, timeout=300)


@contextlib.contextmanager
def running_pool(size: int, engine_flags: str = "") -> Iterator[Pool]:
    with Testbed() as testbed:
        (testbed.folder / "usher.toml").write_text(CONFIG)
        gateway = testbed.start_gateway()
        engines = [testbed.start_engine(*engine_flags.split()) for _ in range(size)]
        for engine in engines:
            testbed.start_sidecar(gateway.url, engine.url)
        gateway.wait_for_workers(size)
        yield Pool(testbed, gateway, engines)


def stats_of(engine: Server) -> Any:
    return call(f"{engine.url}/sim/stats")


def steady_stream() -> None:
    requests = 20
    # The first token takes the delay and one step, 200 ms. The 50th comes at 1,425 ms.
    timing = "--first-token-delay 175ms --step 25ms"
    with running_pool(1, f"{timing} --per-request 0 --per-prefill-token 0") as pool:
        stage = pool.run_load(f"--requests {requests} --concurrency 1 --max-tokens 50")
        medians = [stage[f"median_{name}_ms"] for name in ["ttft", "itl", "e2el"]]
        print_row(
            "first token, gap and last token of a stream"
            " that the engine writes at 200, 25 and 1,425 ms",
            ", ".join(f"{median:,.1f}" for median in medians) + " ms",
        )
        # The pause lets the sidecar report the last request.
        time.sleep(0.1)
        total = pool.gateway.metric_sum("usher_time_to_first_token_seconds_sum")
        print_row(
            "the gateway's own figure for that first token",
            f"{total / requests * 1e3:.1f} ms",
        )

        body = json.dumps({"messages": [], "max_tokens": 9999}).encode()
        with connect(pool.gateway.address) as client:
            client.sendall(raw_post("/v1/chat/completions", body, LIGHT_KEY))
            time.sleep(0.5)
        seconds = seconds_until(lambda: stats_of(pool.engines[0])["open"] == 0)
        print_row("a client leaves, until the engine stops", f"{seconds * 1e3:.0f} ms")


def hang() -> None:
    with running_pool(3) as pool:
        pool.run_load("--requests 30 --concurrency 6")
        call(f"{pool.engines[0].url}/sim/faults", {"hang": True})
        stage = pool.run_load("--rate 10 --duration 25s")
        print_row(
            "one of three engines hangs behind its probe:"
            " failed requests, and the slowest",
            f"{stage['failed']}, {max(stage['latencies']):.1f} s",
        )


def long_prefill() -> None:
    warm_up_requests = 20
    with running_pool(2) as pool:
        pool.run_load(f"--requests {warm_up_requests} --concurrency 4")
        stage = pool.run_load("--requests 1 --input-tokens 160000 --max-tokens 2")
        received = sum(stats_of(engine)["received"] for engine in pool.engines)
        prefill_seconds = stage["mean_ttft_ms"] / 1e3
        print_row(
            f"a prompt that takes {prefill_seconds:.0f} s to read:"
            " failures, and attempts",
            f"{stage['failed']}, {received - warm_up_requests}",
        )


def kill() -> None:
    flags = "--rate 10 --duration 20s --max-tokens 100"
    with running_pool(3) as pool, ThreadPoolExecutor() as threads:
        load = threads.submit(pool.run_load, flags)
        time.sleep(10)
        open_streams = stats_of(pool.engines[0])["open"]
        pool.engines[0].process.kill()
        print_row(
            "one of three engines is killed:"
            " its open streams, and the failures among 200",
            f"{open_streams}, {load.result()['failed']}",
        )


def flood() -> None:
    light_flags = "--rate 2 --arrivals poisson --duration 30s --max-tokens 100"
    flood_flags = (
        "--concurrency 400 --duration 38s --max-tokens lognormal:4.6,0.5"
        " --cut-at-deadline"
    )
    with running_pool(3) as pool, ThreadPoolExecutor() as threads:
        alone = pool.run_load(light_flags)
        flooding = threads.submit(pool.run_load, flood_flags, FLOOD_KEY)
        time.sleep(5)
        beside_flood = pool.run_load(light_flags)
        stages = [alone, beside_flood, flooding.result()]
        print_row(
            "p95 TTFT of a light key alone,"
            " beside 400 clients of another key on 48 slots, and of those",
            ", ".join(f"{stage['p95_ttft_ms']:,.0f}" for stage in stages) + " ms",
        )
        print_row(
            "one of its requests on the idle pool", f"{alone['mean_e2el_ms']:,.0f} ms"
        )


def main() -> None:
    print_heading("what", "measured")
    steady_stream()
    hang()
    long_prefill()
    kill()
    flood()


if __name__ == "__main__":
    main()
