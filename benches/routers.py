"""Mean latency over real sockets on a mixed fleet of simulated engines, beside nginx and two LLM routers from PyPI.

cargo build --release && python3 benches/routers.py [ROUTER,…]

It needs nginx. Every router gets fresh engines and the same requests, at half of what the fleet can serve.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import peers
from common import USHER, call, free_address, heading, row, running, seconds_until
from peers import KEY, MODEL, Router

SPEEDS = [2, 2, 1, 1, 1, 0.5, 0.5, 0.5]
WARM_UP_SECONDS, SECONDS = 25, 50
# Requests a second, and the flags that make the prompts.
WORKLOADS = {"unrelated": (14.5, ""), "shared": (10.5, "--prefixes 64 --prefix-tokens 3000")}

ROUTERS: dict[str, Router] = {
    "nginx least_conn": peers.nginx("least_conn;"),
    **{f"smg {policy}": peers.smg(policy) for policy in ["cache_aware", "power_of_two", "least_load"]},
    **{f"vllm-router {policy}": peers.vllm_router(policy) for policy in ["cache_aware", "power_of_two"]},
    "usher": peers.usher,
}


def measure(router: Router, rate: float, prompts: str) -> Any:
    engines = [free_address() for _ in SPEEDS]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for engine, speed in zip(engines, SPEEDS, strict=True):
            stack.enter_context(running(USHER, "engine", "--listen", engine, "--speed", str(speed)))
        seconds_until(lambda: all(call(f"http://{engine}/health") for engine in engines))
        address, _ = peers.start(router, engines, Path(folder), stack)
        peers.until_serving(address)
        flags = f"""load --url {address} --api-key {KEY} --backend openai-chat --model {MODEL} --seed 1 {prompts}
            --input-tokens lognormal:5,1 --max-tokens lognormal:4.6,0.9 --rate {rate} --arrivals poisson
            --warmup {rate * WARM_UP_SECONDS:.0f} --duration {SECONDS}s --json result.json"""
        subprocess.run([USHER, *flags.split()], cwd=folder, capture_output=True, check=False, timeout=900)
        return json.loads(Path(folder, "result.json").read_text())["stages"][0]


def main() -> None:
    names = [name for name in ROUTERS if len(sys.argv) < 2 or name.startswith(tuple(sys.argv[1].split(",")))]
    heading(
        "router", *(f"{load}: {figure}" for load in WORKLOADS for figure in ["mean ms", "p95 TTFT ms", "succeeded"])
    )
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            ROUTERS[name](free_address(), [], Path(folder))  # Installs it, before two threads would.
        # The engines mostly sleep, so two fleets do not disturb each other.
        with ThreadPoolExecutor() as threads:
            runs = [threads.submit(measure, ROUTERS[name], *workload) for workload in WORKLOADS.values()]
        cells = []
        for stage in (run.result() for run in runs):
            share = stage["completed"] / (stage["completed"] + stage["failed"])
            doubt = "" if stage["valid"] else " (the tester lagged)"
            cells += [f"{stage['mean_e2el_ms']:,.0f}{doubt}", f"{stage['p95_ttft_ms']:,.0f}", f"{share:.1%}"]
        row(name, *cells)


if __name__ == "__main__":
    main()
