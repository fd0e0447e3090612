"""Mean latency over real sockets on a mixed fleet of simulated engines, beside nginx and two LLM routers from PyPI.

cargo build --release && python3 benches/routers.py [ROUTER,…]

It needs nginx. Every router gets fresh engines and the same requests, at half of what the fleet can serve.
"""

import contextlib
import json
import subprocess
import sys
import tempfile
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

from common import USHER, call, free_address, heading, installed, row, running, seconds_until

SPEEDS = [2, 2, 1, 1, 1, 0.5, 0.5, 0.5]
MODEL, KEY = "simulated", "key"
WARM_UP_SECONDS, SECONDS = 25, 50
# Requests a second, and the flags that make the prompts.
WORKLOADS = {"unrelated": (14.5, ""), "shared": (10.5, "--prefixes 64 --prefix-tokens 3000")}

Router = Callable[[str, list[str], Path], list[str]]


def usher(address: str, engines: list[str], _: Path) -> list[str]:
    flags = f"serve --listen {address} --admin-listen {free_address()} --endpoint {MODEL} --api-key {KEY}"
    return [USHER, *flags.split(), *(f"--worker={engine}" for engine in engines)]


def nginx(address: str, engines: list[str], folder: Path) -> list[str]:
    servers = " ".join(f"server {engine};" for engine in engines)
    (folder / "nginx.conf").write_text(f"""
        daemon off; master_process off; pid nginx.pid; events {{ worker_connections 4096; }}
        http {{
            access_log off; client_body_buffer_size 1m;
            upstream engines {{ least_conn; {servers} keepalive 64; }}
            server {{
                listen {address};
                location / {{
                    proxy_pass http://engines; proxy_http_version 1.1; proxy_set_header Connection "";
                    proxy_buffering off;
                }}
            }}
        }}""")
    return ["nginx", "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]


def llm_router(package: str, version: str, subcommand: list[str], policy: str) -> Router:
    def command(address: str, engines: list[str], _: Path) -> list[str]:
        port, metrics_port = (place.split(":")[1] for place in [address, free_address()])
        flags = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}"
        urls = [f"http://{engine}" for engine in engines]
        return [installed(package, version), *subcommand, *flags.split(), "--policy", policy, "--worker-urls", *urls]

    return command


ROUTERS: dict[str, Router] = {
    "nginx least_conn": nginx,
    **{f"smg {p}": llm_router("smg", "1.13.0", ["launch"], p) for p in ["cache_aware", "power_of_two", "least_load"]},
    **{f"vllm-router {p}": llm_router("vllm-router", "0.1.17", [], p) for p in ["cache_aware", "power_of_two"]},
    "usher": usher,
}


def measure(router: Router, rate: float, prompts: str) -> Any:
    address, engines = free_address(), [free_address() for _ in SPEEDS]
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        for engine, speed in zip(engines, SPEEDS, strict=True):
            stack.enter_context(running(USHER, "engine", "--listen", engine, "--speed", str(speed)))
        seconds_until(lambda: all(call(f"http://{engine}/health") for engine in engines))
        stack.enter_context(running(*router(address, engines, Path(folder)), folder=folder))
        hello = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
        seconds_until(lambda: call(f"http://{address}/v1/chat/completions", hello, KEY), pause=0.2)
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
