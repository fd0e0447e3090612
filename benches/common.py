"""What the benchmark scripts share. They run on Linux, with the release binary, and only on loopback."""

import contextlib
import functools
import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[1]
USHER = os.path.abspath(os.environ.get("USHER", ROOT / "target/release/usher"))
CACHE = Path(os.environ.get("USHER_CI_CACHE", Path.home() / ".cache/usher-ci"))
LOOPBACK = urllib.request.build_opener(urllib.request.ProxyHandler({}))
FIRST_EPHEMERAL = int(Path("/proc/sys/net/ipv4/ip_local_port_range").read_text().split()[0])
PORTS = itertools.count(os.getpid() * 50)

Process = subprocess.Popen[bytes]


def lasting_port() -> int:
    """One that the system gives to no other socket before its owner has started, or while that is down."""
    count = FIRST_EPHEMERAL - 1025
    for port in (1025 + number % count for number in itertools.islice(PORTS, max(count, 0))):
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise OSError("no port is free below net.ipv4.ip_local_port_range; raise its start")


def free_address() -> str:
    return f"127.0.0.1:{lasting_port()}"


def call(url: str, body: object = None, key: str = "") -> Any:
    headers = {"content-type": "application/json", "authorization": f"Bearer {key}"}
    request = urllib.request.Request(url, None if body is None else json.dumps(body).encode(), headers)
    with LOOPBACK.open(request, timeout=60) as reply:
        return json.load(reply)


def installed(package: str, version: str) -> str:
    """The program of a package from PyPI, in an environment of its own."""
    program = CACHE / package / "bin" / package
    if not program.exists():
        subprocess.run([sys.executable, "-m", "venv", CACHE / package], check=True)
        subprocess.run([program.with_name("pip"), "install", "--quiet", f"{package}=={version}"], check=True)
    return str(program)


@functools.cache
def timed_engine() -> str:
    """Built by itself, since `cargo build --examples` would build usher again, with the tests' features."""
    CACHE.mkdir(parents=True, exist_ok=True)
    program = str(CACHE / "timed_engine")
    subprocess.run(["rustc", "-O", "--edition=2024", "benches/timed_engine.rs", "-o", program], cwd=ROOT, check=True)
    return program


def seconds_until(condition: Callable[[], object], limit: float = 120, pause: float = 0.002) -> float:
    start = time.monotonic()
    while time.monotonic() - start < limit:
        with contextlib.suppress(OSError):
            if condition():
                return time.monotonic() - start
        time.sleep(pause)
    raise TimeoutError


@contextlib.contextmanager
def running(*command: str, folder: str | None = None, log: Path | None = None) -> Iterator[Process]:
    """A process in a group of its own, all of which is killed afterwards."""
    with open(log or os.devnull, "w") as output:
        process = subprocess.Popen(command, cwd=folder, stdout=output, stderr=output, process_group=0)
    try:
        yield process
    finally:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(process.pid, signal.SIGKILL)
        process.wait()


def family(pid: int) -> list[int]:
    """A process and all that descend from it."""
    children = (child for file in Path(f"/proc/{pid}/task").glob("*/children") for child in file.read_text().split())
    return [pid, *(member for child in children for member in family(int(child)))]


def cpu_seconds(pid: int) -> float:
    """User and system time of all threads, to the nanosecond."""
    return time.clock_gettime(~pid << 3 | 2)  # Linux's id for the CPU clock of another process.


def resident_megabytes(pid: int, peak: bool = False) -> float:
    status = Path(f"/proc/{pid}/status").read_text()
    return int(status.split("VmHWM:" if peak else "VmRSS:")[1].split()[0]) * 1024 / 1e6


def descriptors(pid: int) -> int:
    return len(os.listdir(f"/proc/{pid}/fd"))


def row(*cells: object) -> None:
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def heading(*names: str) -> None:
    row(*names)
    row(*["---"] * len(names))
