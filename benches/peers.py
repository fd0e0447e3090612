"""usher and the proxies that it is compared with, each as the command that puts it in front of some engines."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from common import USHER, call, free_address, installed, running, seconds_until

MODEL, KEY = "simulated", "key"

# From the address to listen on, the engines' addresses and a scratch folder.
Router = Callable[[str, list[str], Path], list[str]]


def usher(address: str, engines: list[str], _: Path) -> list[str]:
    flags = f"serve --listen {address} --admin-listen {free_address()} --endpoint {MODEL} --api-key {KEY}"
    return [USHER, *flags.split(), *(f"--worker={engine}" for engine in engines)]


def nginx(policy: str = "") -> Router:
    def command(address: str, engines: list[str], folder: Path) -> list[str]:
        servers = " ".join(f"server {engine};" for engine in engines)
        (folder / "nginx.conf").write_text(f"""
            daemon off; master_process off; pid nginx.pid; events {{ worker_connections 12000; }}
            http {{
                access_log off; client_body_buffer_size 1m; keepalive_requests 1000000;
                upstream engines {{ {policy} {servers} keepalive 256; keepalive_requests 1000000; }}
                server {{
                    listen {address} backlog=4096;
                    location / {{
                        proxy_pass http://engines; proxy_http_version 1.1; proxy_set_header Connection "";
                        proxy_buffering off;
                    }}
                }}
            }}""")
        return ["nginx", "-p", str(folder), "-c", "nginx.conf", "-e", "stderr"]

    return command


def smg(policy: str, *flags: str) -> Router:
    return llm_router("smg", "1.13.0", "launch", "--policy", policy, *flags)


def vllm_router(policy: str, *flags: str) -> Router:
    return llm_router("vllm-router", "0.1.17", "--policy", policy, *flags)


def llm_router(package: str, version: str, *arguments: str) -> Router:
    def command(address: str, engines: list[str], _: Path) -> list[str]:
        port, metrics_port = (place.split(":")[1] for place in [address, free_address()])
        flags = f"--host 127.0.0.1 --port {port} --prometheus-host 127.0.0.1 --prometheus-port {metrics_port}"
        urls = [f"http://{engine}" for engine in engines]
        return [installed(package, version), *arguments, *flags.split(), "--worker-urls", *urls]

    return command


def start(router: Router, engines: list[str], folder: Path, stack: contextlib.ExitStack) -> tuple[str, int]:
    """Its address and its process id."""
    address = free_address()
    process = stack.enter_context(running(*router(address, engines, folder), folder=str(folder), log=folder / "log"))
    return address, process.pid


def until_serving(address: str) -> None:
    hello = {"model": MODEL, "messages": [{"role": "user", "content": "Hi"}], "max_tokens": 1}
    seconds_until(lambda: call(f"http://{address}/v1/chat/completions", hello, KEY), pause=0.2)
