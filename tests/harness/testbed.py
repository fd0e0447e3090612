"""Runs usher's commands together: gateways, sidecars, simulated engines and load.

A stage is the results of `usher load` for one level of load. A bare engine is a worker
that has no sidecar. A launch is one worker that the gateway has ordered, and a group is
the config's description of one kind of such workers.
"""

import json
import os
import subprocess
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from harness.client import call_text
from harness.gateway import API_KEY, ENDPOINT, JOIN_TOKEN, Gateway, secret_of
from harness.ports import free_address
from harness.processes import Environment, Process, ProcessSet, Server
from harness.programs import USHER
from harness.wait import eventually

# The opening keys of an endpoint's table, for an endpoint that sidecars can join.
JOINABLE_ENDPOINT = f'name = "{ENDPOINT}"\njoin_token = "{JOIN_TOKEN}"'


class Testbed(ProcessSet):
    """A process set that knows usher's commands.

    A `new_*` method returns a server that is not started yet. A `start_*` method starts
    one. For a gateway or a sidecar, `binary` selects another usher than the one under
    test. `memory_cap` limits each usher process to that many bytes of data
    (RLIMIT_DATA).
    """

    # Despite its name, pytest must not collect this class as a test.
    __test__ = False

    def __init__(
        self,
        folder: Path | None = None,
        env: Environment = os.environ,
        memory_cap: int | None = None,
    ) -> None:
        super().__init__(folder, env)
        self._wrapper = ["prlimit", f"--data={memory_cap}"] if memory_cap else []

    def usher(self, binary: str = USHER) -> list[str]:
        """Returns the command that runs usher, under the memory cap if there is one."""
        return [*self._wrapper, binary]

    def write_config(
        self,
        rest: str = "",
        top: str = "",
        first_endpoint: str = JOINABLE_ENDPOINT,
        more_keys: Iterable[str] = (),
    ) -> None:
        """Writes usher.toml, with API_KEY as the key "app", and at least one endpoint.

        `top` holds top-level keys. `first_endpoint` opens the endpoint's table. `rest`
        continues that table, and may open further tables. `more_keys` names further API
        keys, whose secrets `secret_of` gives.
        """
        secrets = {"app": API_KEY} | {name: secret_of(name) for name in more_keys}
        keys = [
            f'{{ name = "{name}", secret = "{secrets[name]}" }}' for name in secrets
        ]
        (self.folder / "usher.toml").write_text(f"""
            keys = [{", ".join(keys)}]
            {top}
            [[endpoints]]
            {first_endpoint}
            {rest}
        """)

    def new_gateway(
        self,
        *flags: object,
        binary: str = USHER,
        name: str = "gateway",
        address: str | None = None,
    ) -> Gateway:
        return Gateway(self, self.usher(binary), flags, name, address)

    def start_gateway(
        self, *flags: object, binary: str = USHER, address: str | None = None
    ) -> Gateway:
        """Starts a gateway, and waits until it answers."""
        gateway = self.new_gateway(*flags, binary=binary, address=address).start()
        gateway.wait_until_up()
        return gateway

    def new_engine(self, *flags: object) -> Server:
        """Returns a simulated engine, which is `usher engine`."""
        address = free_address()
        command = [*self.usher(), "engine", "--listen", address, *flags]
        return Server(self, "engine", address, command)

    def start_engine(self, *flags: object) -> Server:
        """Starts a simulated engine, and waits until it is healthy."""
        engine = self.new_engine(*flags).start()
        wait_until_healthy(engine)
        return engine

    def new_sidecar(
        self,
        gateway_url: str,
        engine_url: str,
        *flags: object,
        binary: str = USHER,
        endpoint: str = ENDPOINT,
        name: str = "sidecar",
        address: str | None = None,
    ) -> Server:
        address = address or free_address()
        command = [
            *self.usher(binary),
            "worker",
            *["--gateway", gateway_url, "--endpoint", endpoint],
            *["--join-token", JOIN_TOKEN, "--listen", address],
            *["--engine", engine_url, *flags],
        ]
        return Server(self, name, address, command)

    def start_sidecar(
        self,
        gateway_url: str,
        engine_url: str,
        *flags: object,
        binary: str = USHER,
        endpoint: str = ENDPOINT,
    ) -> Server:
        """Starts a sidecar in front of an engine, and does not wait for it to join."""
        sidecar = self.new_sidecar(
            gateway_url, engine_url, *flags, binary=binary, endpoint=endpoint
        )
        return sidecar.start()

    def start_load(self, *flags: object) -> Process:
        """Starts `usher load` in the background."""
        return self.start(*self.usher(), "load", *flags, log=self.new_log("load"))

    def run_load(self, *flags: object, check: bool = True, timeout: float = 900) -> Any:
        """Runs `usher load` to its end, and returns the first stage of its report.

        With `check`, any exit status but 0 raises an exception.
        """
        log = self.new_log("load")
        report = log.with_suffix(".json")
        process = self.start(*self.usher(), "load", "--json", report, *flags, log=log)
        status = process.wait(timeout)
        if check and status != 0:
            raise subprocess.CalledProcessError(status, process.args)
        return first_stage(report)

    def launched_sidecars(self) -> dict[str, int]:
        """Returns the process id of each running launched sidecar, by its launch id."""
        return {
            process.launch_id: process.pid
            for process in self.running()
            if process.launch_id
        }


def wait_until_healthy(engine: Server) -> None:
    """Waits until an engine answers /health without an error status."""
    eventually(lambda: call_text(f"{engine.url}/health") is not None, interval=0.02)


def first_stage(report: Path) -> Any:
    """Returns the first stage in a file that `usher load --json` has written."""
    return json.loads(report.read_text())["stages"][0]


def bare_engine_table(url: str, keys: str = "") -> str:
    """Returns the config's table for a bare engine, with further `keys` in TOML."""
    return f'[[endpoints.workers]]\nurl = "{url}"\n{keys}\n'


def simulated_engine_command(*flags: str, usher: Sequence[str] = (USHER,)) -> str:
    """Returns a group's `command` that runs a simulated engine, as a TOML array."""
    return json.dumps([*usher, "engine", "--listen", "127.0.0.1:{port}", *flags])
