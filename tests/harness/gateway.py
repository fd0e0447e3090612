"""A gateway's process, and the calls that tests make to its two addresses."""

import subprocess
import urllib.error
from collections.abc import Sequence
from typing import Any

from harness import client
from harness.ports import free_address
from harness.processes import ProcessSet, Server
from harness.wait import eventually

# The endpoint and the secrets that tests use unless they say otherwise.
ENDPOINT = "llm"
API_KEY = "the-api-key"
JOIN_TOKEN = "the-join-token"
# Flags for `usher serve` that set those up without a config file.
QUICK_START_FLAGS = (
    f"--endpoint {ENDPOINT} --api-key {API_KEY} --join-token {JOIN_TOKEN}".split()
)


def secret_of(key_name: str) -> str:
    """Returns the secret of one of the `more_keys` of `Testbed.write_config`."""
    return f"a-long-enough-secret-for-{key_name}"


class Gateway(Server):
    """`usher serve`. It reads usher.toml in the folder of `owner`, if there is one.

    `usher` is the command that runs the binary. `address` and `url` are for clients and
    sidecars, and `admin_address` and `admin_url` are for the admin API.
    """

    def __init__(
        self,
        owner: ProcessSet,
        usher: Sequence[str],
        flags: Sequence[object] = (),
        name: str = "gateway",
        address: str | None = None,
    ) -> None:
        address = address or free_address()
        self.usher = usher
        self.admin_address = free_address()
        self.admin_url = f"http://{self.admin_address}"
        addresses = ["--listen", address, "--admin-listen", self.admin_address]
        super().__init__(owner, name, address, [*usher, "serve", *addresses, *flags])

    def wait_until_up(self) -> None:
        """Waits until the admin address answers, and fails if the gateway exits."""

        def answers() -> bool:
            if self.process.poll() is not None:
                raise RuntimeError("the gateway ended as it started")
            try:
                client.call_text(self.admin_url)
            except urllib.error.HTTPError:
                pass  # A gateway that asks for its admin token is up too.
            return True

        eventually(answers)

    def stop(self, timeout: float = 60) -> int:
        """Sends SIGTERM, and returns the exit status once the gateway has ended."""
        self.process.terminate()
        return self.process.wait(timeout)

    def admin(self, path: str) -> Any:
        """Returns the JSON at a path of the admin address."""
        return client.call(self.admin_url + path)

    def admin_command(self, *arguments: str) -> str:
        """Runs a command such as `usher keys list` on it, and returns the output."""
        command = [*self.usher, *arguments, "--admin", self.admin_url]
        return subprocess.check_output(command, text=True).strip()

    def status(self) -> Any:
        return self.admin("/api/status")

    def peers(self) -> Any:
        """Returns the other gateways that share this gateway's store."""
        return self.status()["gateway"]["peers"]

    def is_leader(self) -> bool:
        """Returns whether this gateway has been elected to launch the workers."""
        return bool(self.status()["gateway"]["role"] == "leader")

    def scaling(self) -> Any:
        """Returns the first endpoint's autoscaling status, or None if it has none."""
        return self.status()["endpoints"][0]["scaling"]

    def workers(self) -> list[Any]:
        """Returns the status of each worker of every endpoint."""
        endpoints = self.status()["endpoints"]
        return [worker for endpoint in endpoints for worker in endpoint["workers"]]

    def worker_values(self, field: str) -> list[Any]:
        """Returns one field of each worker's status, such as "state"."""
        return [worker[field] for worker in self.workers()]

    def wait_for_workers(self, count: int) -> None:
        """Waits until there are exactly `count` workers, and all are ready."""
        eventually(lambda: self.worker_values("state") == ["ready"] * count)

    def metrics(self) -> dict[str, float]:
        return client.metrics(self.admin_url)

    def metric(self, series: str) -> float:
        """Returns the value of one series, such as `name{label="x"}`."""
        return self.metrics()[series]

    def metric_sum(self, name: str, containing: str = "") -> float:
        """Returns the sum of those series of a metric whose text has `containing`."""
        return sum(
            value
            for series, value in self.metrics().items()
            if series.split("{")[0] == name and containing in series
        )

    def ticket(self, **fields: object) -> Any:
        """Returns the answer of /route/, whose `signature` is the whole signed ticket.

        `fields` add to the request, or replace its values.
        """
        body = {"endpoint": ENDPOINT, "api_key": API_KEY, **fields}
        return client.call(f"{self.url}/route/", body)

    def ticket_flags(self, endpoint: str = ENDPOINT, key: str = API_KEY) -> list[str]:
        """Returns the flags that make `usher load` use this gateway's ticket flow."""
        return ["--gateway", self.url, "--endpoint", endpoint, "--api-key", key]

    def proxy_flags(self, endpoint: str = ENDPOINT, key: str = API_KEY) -> list[str]:
        """Returns the flags that make `usher load` use this gateway's proxy."""
        target = ["--url", self.url, "--backend", "openai", "--model", endpoint]
        return [*target, "--api-key", key]
