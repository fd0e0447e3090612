"""The commands that put usher, or a proxy to compare it with, in front of engines.

The scripts that import this have put tests/ on the path, for the harness.
"""

from collections.abc import Callable
from pathlib import Path

from harness.client import call
from harness.gateway import API_KEY
from harness.ports import free_address, free_port, port_of
from harness.processes import ProcessSet, Server
from harness.programs import USHER, pypi_program
from harness.wait import eventually

# The model that the engines serve, which is also the name of usher's endpoint.
MODEL = "simulated"

# Returns a router's command line. It takes the address to listen on, the engines'
# addresses, and a folder for any config file.
Router = Callable[[str, list[str], Path], list[str]]


def usher(*flags: str, binary: str = USHER) -> Router:
    def command(address: str, engines: list[str], _folder: Path) -> list[str]:
        addresses = ["--listen", address, "--admin-listen", free_address()]
        endpoint = ["--endpoint", MODEL, "--api-key", API_KEY]
        workers = [f"--worker={engine}" for engine in engines]
        return [binary, "serve", *addresses, *endpoint, *workers, *flags]

    return command


def nginx(policy: str = "", proxy_settings: str = "") -> Router:
    """Returns nginx in one process. Each argument is a directive, like `ip_hash;`."""

    def command(address: str, engines: list[str], folder: Path) -> list[str]:
        servers = " ".join(f"server {engine};" for engine in engines)
        (folder / "nginx.conf").write_text(f"""
            daemon off;
            master_process off;
            pid nginx.pid;
            events {{ worker_connections 12000; }}
            http {{
                access_log off;
                client_body_buffer_size 1m;
                keepalive_requests 1000000;
                upstream engines {{
                    {policy}
                    {servers}
                    keepalive 256;
                    keepalive_requests 1000000;
                }}
                server {{
                    listen {address} backlog=4096;
                    location / {{
                        proxy_pass http://engines;
                        proxy_http_version 1.1;
                        proxy_set_header Connection "";
                        proxy_buffering off;
                        {proxy_settings}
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
    """Returns one of the two routers from PyPI, which share their flags."""

    def command(address: str, engines: list[str], _folder: Path) -> list[str]:
        return [
            pypi_program(package, version),
            *arguments,
            *["--host", "127.0.0.1", "--port", str(port_of(address))],
            *["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port())],
            *["--worker-urls", *(f"http://{engine}" for engine in engines)],
        ]

    return command


def start(router: Router, engines: list[str], owner: ProcessSet) -> Server:
    """Starts a router in front of the engines at these addresses."""
    address = free_address()
    command = router(address, engines, owner.folder)
    return Server(owner, "router", address, command).start()


def wait_until_serving(router: Server) -> None:
    messages = [{"role": "user", "content": "Hi"}]
    body = {"model": MODEL, "messages": messages, "max_tokens": 1}
    url = f"{router.url}/v1/chat/completions"
    eventually(lambda: call(url, body, API_KEY), interval=0.2)
