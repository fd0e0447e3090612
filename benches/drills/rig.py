"""The pool under test: gateways, and two endpoints that between them have every kind of worker.

`own` has a bare engine, a direct sidecar, and a relayed sidecar that starts its engine. `launched` has two workers of
the process provider. Whatever has a fixed port is reached through a wire.
"""

import json
import signal
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from common import USHER, call, lasting_port, seconds_until
from processes import Clock, Found, Service, census, send
from wires import Wire

KEY, JOIN_TOKEN = "drill-key", "drill-join-token"
WORKERS = {"own": 3, "launched": 2}
SLOTS = 3
PROGRAM = str(Path(USHER).resolve())


@dataclass
class Part:
    """One process that a fault can hit. Without a `service`, usher itself has to replace it."""

    name: str
    pid: int
    port: int
    clock: Clock
    service: Service | None = None


class Rig:
    def __init__(self, folder: Path) -> None:
        self.folder, self.record = folder, folder / "record"
        self.services: dict[str, Service] = {}
        self.wires: dict[str, Wire] = {}
        self.admins: dict[str, str] = {}
        self.launched_clock = Clock(folder / "launched.clock")
        self.record.touch()

    def start(self, gateways: int, state: str) -> None:
        for name in ["bare", "direct"]:
            port = self.wire(f"{name}-engine").target
            self.run(f"{name}-engine", *self.engine(name, str(port)))
        self.configure(state)
        for name in [f"gateway-{letter}" for letter in "ab"[:gateways]]:
            wire, self.admins[name] = self.wire(name), f"127.0.0.1:{lasting_port()}"
            addresses = ["--listen", f"127.0.0.1:{wire.target}", "--admin-listen", self.admins[name]]
            self.run(name, PROGRAM, "serve", *addresses, "--advertise", f"http://{wire.address}")
        self.sidecar("direct", "--engine", self.wires["direct-engine"].address)
        self.sidecar("relayed", "--relay", "--engine", f"127.0.0.1:{lasting_port()}", "--", *self.engine("relayed"))

    def stop(self) -> None:
        def is_empty() -> bool:
            left = census(self.folder)
            for process in left:
                send(process.pid, signal.SIGKILL)
            return not left and all([service.has_ended() for service in self.services.values()])

        seconds_until(is_empty, pause=0.1)

    def wire(self, name: str) -> Wire:
        return self.wires.setdefault(name, Wire(lasting_port()))

    def run(self, name: str, *command: str) -> None:
        self.services[name] = Service(self.folder, name, self.wires[name].target, *command)

    def engine(self, name: str, port: str = "{port}") -> list[str]:
        return [
            sys.executable,
            "-IS",
            str(Path(__file__).resolve().with_name("echo_engine.py")),
            name,
            port,
            str(self.record),
        ]

    def sidecar(self, name: str, *engine: str) -> None:
        wire = self.wire(f"{name}-sidecar")
        place = ["--gateway", self.wires["gateway-a"].address, "--endpoint", "own", "--join-token", JOIN_TOKEN]
        addresses = ["--listen", f"127.0.0.1:{wire.target}", "--advertise", f"http://{wire.address}"]
        self.run(f"{name}-sidecar", PROGRAM, "worker", "--name", name, f"--slots={SLOTS}", *place, *addresses, *engine)

    def configure(self, state: str) -> None:
        # Shorter than the defaults, so that a fault of a few seconds passes them.
        times = """
            ticket_hold = "1s"
            probe_interval = "300ms"
            report_timeout = "2s"
            stall_timeout = "3s"
        """
        (self.folder / "usher.toml").write_text(f"""
            state = "{state}"
            keys = [{{ name = "app", secret = "{KEY}" }}]
            [[endpoints]]
            name = "own"
            join_token = "{JOIN_TOKEN}"
            {times}
            workers = [{{ name = "bare", url = "http://{self.wires["bare-engine"].address}", slots = {SLOTS} }}]
            [[endpoints]]
            name = "launched"
            {times}
            scaling = {{ min_workers = {WORKERS["launched"]}, benchmark = false }}
            [[endpoints.groups]]
            name = "local"
            provider = "process"
            command = {json.dumps(self.engine("launched"))}
            env = {{ FAKETIME_TIMESTAMP_FILE = "{self.launched_clock.file}" }}
            slots = {SLOTS}
            max_workers = {WORKERS["launched"]}
        """)

    def gateways(self) -> list[Service]:
        return [self.services[name] for name in self.admins]

    def statuses(self) -> dict[str, Any]:
        return {name: call(f"http://{admin}/api/status") for name, admin in self.admins.items()}

    def workers(self) -> Iterator[tuple[str, Any]]:
        """Each worker as each gateway sees it."""
        for gateway, status in self.statuses().items():
            yield from ((gateway, worker) for endpoint in status["endpoints"] for worker in endpoint["workers"])

    def parts(self) -> list[Part]:
        parts = [Part(it.name, it.process.pid, it.port, it.clock, it) for it in self.services.values()]
        ports = {worker["launch"]: int(worker["url"].rsplit(":", 1)[1].strip("/")) for _, worker in self.workers()}
        clocks = {"relayed": self.services["relayed-sidecar"].clock, "launched": self.launched_clock}
        for process in census(self.folder):
            if (launch := launch_of(process)) and launch in ports:
                parts.append(Part("launched-sidecar", process.pid, ports[launch], self.launched_clock))
            elif process.words[:1] == [sys.executable] and (name := process.words[3]) in clocks:
                parts.append(Part(f"{name}-engine", process.pid, int(process.words[4]), clocks[name]))
        return parts


def launch_of(process: Found) -> str | None:
    return process.words[3] if process.words[1:3] == ["worker", "--launch"] else None
