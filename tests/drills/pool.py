"""The system that the drills run on: gateways, and every kind of worker.

The endpoint `own` has a bare engine (one with no sidecar), a sidecar that clients call
directly, and a relayed sidecar, which clients reach through a gateway and which starts
its own engine. The endpoint `launched` has two workers that the gateways start as local
processes. Every server that the drills start themselves is reached through a forwarder,
a TCP proxy that a fault can cut. Only the gateways' status and the engines' counts of
open requests are read directly.
"""

import json
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from clocks import Clock, remove_shared_memory
from harness.forwarder import Forwarder
from harness.gateway import JOIN_TOKEN, Gateway
from harness.ports import free_address, port_of
from harness.postgres import Postgres
from harness.processes import Server
from harness.programs import USHER
from harness.testbed import Testbed

# The number of workers, by endpoint.
WORKER_COUNTS = {"own": 3, "launched": 2}
SLOTS = 3
# The names of the API keys that requests take turns with.
KEYS = [f"key-{number}" for number in range(100)]
# The keys for a rollout, in which usher compares each key's requests on both versions.
ROLLOUT_KEYS = {"stays": "rollout-stays", "leaves": "rollout-leaves"}
# The version of echo_engine.py with which every engine starts.
FIRST_VERSION = "good-0"
ECHO_ENGINE = Path(__file__).resolve().with_name("echo_engine.py")
# These are shorter than the defaults, so that a fault of a few seconds outlasts them.
SHORT_TIMEOUTS = """
    ticket_hold = "1s"
    probe_interval = "300ms"
    report_timeout = "2s"
    stall_timeout = "3s"
"""


@dataclass
class Component:
    """One process that a fault can hit."""

    # The name contains the role: "gateway", "sidecar" or "engine".
    name: str
    pid: int
    port: int
    clock: Clock
    # The server to start again after a kill. If it is None, usher started the process
    # and has to replace it.
    server: Server | None = None


def has_ended(server: Server) -> bool:
    """Returns whether the server's process has ended, and if so tidies up after it."""
    if server.process.poll() is None:
        return False
    remove_shared_memory(server.process.pid)
    return True


class Pool:
    def __init__(self, testbed: Testbed) -> None:
        self.testbed = testbed
        self.folder = testbed.folder
        # Every engine records in this file each request that it begins and ends.
        self.engine_record = self.folder / "record"
        self.engine_record.touch()
        # These dicts are keyed by a server's name. `servers` includes the gateways, and
        # `forwarders` also has "database" if there is a PostgreSQL.
        self.servers: dict[str, Server] = {}
        self.gateways: dict[str, Gateway] = {}
        self.clocks: dict[str, Clock] = {}
        self.forwarders: dict[str, Forwarder] = {}
        # All launched sidecars and their engines share this clock. They inherit
        # libfaketime from their gateway, and the config points them to this file.
        self.launched_clock = Clock(self.folder / "launched.clock")
        # The gateways are started through this link, so that a fault can replace their
        # binary.
        self.gateway_binary = self.folder / "usher"
        self.install_gateway_binary(USHER)
        # The config's `state`, and the last good version of the launched engines.
        self.state = "usher.db"
        self.launched_version = FIRST_VERSION

    def install_gateway_binary(self, program: str) -> None:
        self.gateway_binary.unlink(missing_ok=True)
        self.gateway_binary.symlink_to(Path(program).resolve())

    def start(self, gateway_count: int) -> None:
        """Starts everything. One gateway gets SQLite, and two share PostgreSQL."""
        if gateway_count > 1:
            postgres = self.testbed.enter_context(Postgres())
            forwarder = self.add_forwarder("database", postgres.address)
            self.state = postgres.new_database(through=forwarder.address)
        self.testbed.callback(self.tidy_up_after_servers)
        self.start_engine("bare")
        self.start_engine("direct")
        self.write_config(self.launched_version)
        for name in ["gateway-a", "gateway-b"][:gateway_count]:
            self.start_gateway(name)
        self.start_sidecar("direct", self.forwarders["direct-engine"].address)
        own_engine = self.engine_command("relayed")
        self.start_sidecar("relayed", free_address(), "--relay", "--", *own_engine)

    def tidy_up_after_servers(self) -> None:
        for server in self.servers.values():
            remove_shared_memory(server.process.pid)

    def add_forwarder(self, name: str, target: str) -> Forwarder:
        self.forwarders[name] = self.testbed.enter_context(Forwarder(target))
        return self.forwarders[name]

    def start_on_own_clock(self, server: Server) -> None:
        clock = Clock(self.folder / f"{server.name}.clock")
        server.env = clock.environment()
        self.clocks[server.name] = clock
        self.servers[server.name] = server.start()

    def engine_command(
        self, kind: str, port: str = "{port}", version: str = FIRST_VERSION
    ) -> list[str]:
        # With -I and -S Python starts faster, and ignores the machine's own setup.
        script = [sys.executable, "-IS", str(ECHO_ENGINE)]
        return [*script, kind, port, str(self.engine_record), version]

    def start_engine(self, kind: str) -> None:
        name = f"{kind}-engine"
        address = free_address()
        self.add_forwarder(name, address)
        command = self.engine_command(kind, str(port_of(address)))
        self.start_on_own_clock(Server(self.testbed, name, address, command))

    def start_gateway(self, name: str) -> None:
        forwarder = self.add_forwarder(name, free_address())
        self.gateways[name] = self.testbed.new_gateway(
            "--advertise",
            forwarder.url,
            binary=str(self.gateway_binary),
            name=name,
            address=forwarder.target,
        )
        self.start_on_own_clock(self.gateways[name])

    def start_sidecar(self, kind: str, engine_address: str, *flags: str) -> None:
        name = f"{kind}-sidecar"
        forwarder = self.add_forwarder(name, free_address())
        sidecar = self.testbed.new_sidecar(
            self.forwarders["gateway-a"].address,
            engine_address,
            *["--name", kind, "--slots", SLOTS, "--advertise", forwarder.url, *flags],
            endpoint="own",
            name=name,
            address=forwarder.target,
        )
        self.start_on_own_clock(sidecar)

    def write_config(self, launched_version: str, spare_room: int = 0) -> None:
        """Writes the config. `spare_room` allows that many more launched workers."""
        command = self.engine_command("launched", version=launched_version)
        tables = f"""
            {SHORT_TIMEOUTS}
            [[endpoints.workers]]
            name = "bare"
            url = "{self.forwarders["bare-engine"].url}"
            slots = {SLOTS}

            [[endpoints]]
            name = "launched"
            {SHORT_TIMEOUTS}
            scaling = {{ min_workers = {WORKER_COUNTS["launched"]}, benchmark = false }}
            [[endpoints.groups]]
            name = "local"
            provider = "process"
            command = {json.dumps(command)}
            env = {{ FAKETIME_TIMESTAMP_FILE = "{self.launched_clock.file}" }}
            slots = {SLOTS}
            max_workers = {WORKER_COUNTS["launched"] + spare_room}
        """
        self.testbed.write_config(
            tables,
            top=f'state = "{self.state}"',
            first_endpoint=f'name = "own"\njoin_token = "{JOIN_TOKEN}"',
            more_keys=[*KEYS, *ROLLOUT_KEYS.values()],
        )

    def statuses(self) -> dict[str, Any]:
        """Returns each gateway's /api/status, by the gateway's name."""
        return {name: gateway.status() for name, gateway in self.gateways.items()}

    def workers(self) -> Iterator[Any]:
        """Yields the status of each worker as each gateway sees it."""
        for gateway in self.gateways.values():
            yield from gateway.workers()

    def components(self, role: str = "") -> list[Component]:
        """Returns the processes that have `role` in their name, or all of them."""
        components = [
            Component(name, server.process.pid, server.port, self.clocks[name], server)
            for name, server in self.servers.items()
        ]
        components += self.components_that_usher_started()
        return [component for component in components if role in component.name]

    def components_that_usher_started(self) -> Iterator[Component]:
        sidecar_urls = {worker["launch"]: worker["url"] for worker in self.workers()}
        engine_clocks = {
            "relayed": self.clocks["relayed-sidecar"],
            "launched": self.launched_clock,
        }
        for process in self.testbed.running():
            if process.launch_id and process.launch_id in sidecar_urls:
                port = port_of(sidecar_urls[process.launch_id])
                clock = self.launched_clock
                yield Component("launched-sidecar", process.pid, port, clock)
            elif process.arguments[:1] == [sys.executable]:
                # These are the arguments that `engine_command` puts after the script.
                kind, port_text = process.arguments[3:5]
                if kind in engine_clocks:
                    clock = engine_clocks[kind]
                    yield Component(
                        f"{kind}-engine", process.pid, int(port_text), clock
                    )
