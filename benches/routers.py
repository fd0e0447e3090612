"""Compares usher's latency with nginx's and two LLM routers', over real sockets.

    cargo build --release && python3 benches/routers.py [ROUTER,…]

A ROUTER is the start of a name in ROUTERS, such as `smg`. The script needs nginx, and
installs the LLM routers from PyPI. Every router gets new simulated engines of mixed
speeds and the same requests. The rates are about half of the highest that usher's
`balanced` policy reaches on these engines, in docs/performance.md.
"""

import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))

import peers
from harness.gateway import API_KEY
from harness.ports import free_address
from harness.tables import print_heading, print_row
from harness.testbed import Testbed
from peers import MODEL, Router

# Each engine's speed, as a multiple of the simulated engine's default.
ENGINE_SPEEDS = [2, 2, 1, 1, 1, 0.5, 0.5, 0.5]
# The warm-up is a number of requests: this many times the workload's rate. `usher load`
# sends them 8 at a time, and not at that rate.
WARM_UP_REQUESTS_PER_RATE = 25
MEASURED_SECONDS = 50


@dataclass
class Workload:
    requests_per_second: float
    # The flags of `usher load` that give the prompts shared prefixes.
    prefix_flags: str = ""


WORKLOADS = {
    "unrelated": Workload(14.5),
    "shared": Workload(10.5, "--prefixes 64 --prefix-tokens 3000"),
}
ROUTERS: dict[str, Router] = {
    "nginx least_conn": peers.nginx("least_conn;"),
    "smg cache_aware": peers.smg("cache_aware"),
    "smg power_of_two": peers.smg("power_of_two"),
    "smg least_load": peers.smg("least_load"),
    "vllm-router cache_aware": peers.vllm_router("cache_aware"),
    "vllm-router power_of_two": peers.vllm_router("power_of_two"),
    "usher": peers.usher(),
}


def measure(router: Router, workload: Workload) -> Any:
    """Returns the stage of `usher load`'s JSON report, for a router and workload."""
    rate = workload.requests_per_second
    with Testbed() as testbed:
        engines = [testbed.start_engine("--speed", speed) for speed in ENGINE_SPEEDS]
        server = peers.start(router, [engine.address for engine in engines], testbed)
        peers.wait_until_serving(server)
        flags = f"""
            --url {server.url} --api-key {API_KEY} --backend openai-chat --model {MODEL}
            --seed 1 {workload.prefix_flags}
            --input-tokens lognormal:5,1 --max-tokens lognormal:4.6,0.9
            --rate {rate} --arrivals poisson
            --warmup {rate * WARM_UP_REQUESTS_PER_RATE:.0f}
            --duration {MEASURED_SECONDS}s
        """
        # Failed requests are a result here, so the exit status is not checked.
        return testbed.run_load(*flags.split(), check=False)


def install(router: Router) -> None:
    """Builds the router's command once, which installs the router if it is missing."""
    with tempfile.TemporaryDirectory() as folder:
        router(free_address(), [], Path(folder))


def cells_of(stage: Any) -> list[str]:
    succeeded = stage["completed"] / (stage["completed"] + stage["failed"])
    # A stage is invalid if the tester limited it, but also if no request succeeded.
    remark = "" if stage["valid"] else " (the tester lagged)"
    return [
        f"{stage['mean_e2el_ms']:,.0f}{remark}",
        f"{stage['p95_ttft_ms']:,.0f}",
        f"{succeeded:.1%}",
    ]


def main() -> None:
    name_starts = tuple(sys.argv[1].split(",")) if len(sys.argv) > 1 else ("",)
    figures = ["mean ms", "p95 TTFT ms", "succeeded"]
    columns = [f"{workload}: {figure}" for workload in WORKLOADS for figure in figures]
    print_heading("router", *columns)
    for name, router in ROUTERS.items():
        if not name.startswith(name_starts):
            continue
        # Otherwise the two threads below would both install it.
        install(router)
        # The engines mostly sleep, so the workloads do not disturb each other.
        with ThreadPoolExecutor() as threads:
            runs = [
                threads.submit(measure, router, workload)
                for workload in WORKLOADS.values()
            ]
        print_row(name, *(cell for run in runs for cell in cells_of(run.result())))


if __name__ == "__main__":
    main()
