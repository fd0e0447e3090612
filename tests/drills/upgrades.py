"""The drills' upgrades, which no client may notice: handovers and rollouts.

In a handover, SIGUSR2 makes a gateway pass everything to a new process. In a rollout, a
reload gives the launched engines another version.
"""

import itertools
import os
import random
import select
import shutil
import signal
from collections.abc import Iterator
from typing import cast

from checks import RECOVERY_SECONDS, Violation, require_eventually
from harness.client import call
from harness.gateway import Gateway
from harness.processes import Process, send_signal
from harness.programs import USHER
from harness.wait import eventually
from pool import WORKER_COUNTS, Pool, has_ended
from traffic import Traffic

# The kinds of bad version that echo_engine.py can play.
BAD_VERSIONS = ["failing", "refusing", "crashing"]
# What a gateway logs when its successor has failed.
HANDOVER_FAILED = "no handover"
# usher watches a version for this long if it seems worse. That can happen by chance,
# since the drills' clients abandon requests at random.
DOUBT_SECONDS = 120


class Successor:
    """A gateway's new process. It has the methods of `Process` that the drills use.

    It is no child of this script, so its exit status cannot be read.
    """

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.returncode: str | None = None
        # Unlike its id, this never comes to mean another process.
        self._descriptor = os.pidfd_open(pid)

    def poll(self) -> str | None:
        has_exited, _, _ = select.select([self._descriptor], [], [], 0)
        if has_exited:
            self.returncode = "unknown"
        return self.returncode

    def terminate(self) -> None:
        signal.pidfd_send_signal(self._descriptor, signal.SIGTERM)

    def kill(self) -> None:
        signal.pidfd_send_signal(self._descriptor, signal.SIGKILL)


class Upgrades:
    def __init__(self, pool: Pool, traffic: Traffic, rng: random.Random) -> None:
        self.pool = pool
        self.traffic = traffic
        self.rng = rng
        self.version_numbers = itertools.count(1)

    def hand_over(self) -> str:
        """Hands a gateway over. Its launched workers have to go on running."""
        gateway = self.rng.choice(list(self.pool.gateways.values()))
        self.traffic.spares_tickets = True
        launches = self.pool.testbed.launched_sidecars()
        send_signal(gateway.process.pid, signal.SIGUSR2)

        def still_running() -> Iterator[str]:
            if not has_ended(gateway):
                yield f"{gateway.name} does not hand over"

        require_eventually(still_running, timeout=60)
        gateway.process = cast(Process, self.find_successor(gateway))
        if self.pool.testbed.launched_sidecars() != launches:
            raise Violation("the handover has changed the launched workers")
        return gateway.name

    def find_successor(self, gateway: Gateway) -> Successor:
        for process in self.pool.testbed.running():
            if "serve" in process.arguments and gateway.address in process.arguments:
                return Successor(process.pid)
        raise Violation(f"{gateway.name} has ended without a successor")

    def hand_over_in_vain(self) -> str:
        """Asks for a handover to a binary that exits at once."""
        gateway = self.rng.choice(list(self.pool.gateways.values()))
        self.traffic.spares_tickets = True
        earlier_failures = gateway.log.read_text().count(HANDOVER_FAILED)
        self.pool.install_gateway_binary(shutil.which("false") or "/bin/false")
        send_signal(gateway.process.pid, signal.SIGUSR2)

        def not_noticed() -> Iterator[str]:
            if gateway.log.read_text().count(HANDOVER_FAILED) == earlier_failures:
                yield f"{gateway.name} does not say that the handover has failed"

        require_eventually(not_noticed, timeout=60)
        self.pool.install_gateway_binary(USHER)
        return gateway.name

    def roll_out_good_version(self) -> str:
        version = f"good-{next(self.version_numbers)}"
        self.reload(version, spare_room=1)

        def not_replaced() -> Iterator[str]:
            self.require_enough_workers()
            if self.rollout_state() == "halted":
                raise Violation(f"the rollout of {version} has halted")
            if (running := set(self.launched_versions().values())) != {version}:
                yield f"{version} has not replaced the others: {running}"

        require_eventually(not_replaced, DOUBT_SECONDS + RECOVERY_SECONDS)
        # For another minute, the next fault would count against the new version.
        if self.rollout_state() == "proving":
            decision = {"endpoint": "launched", "group": "local", "action": "accept"}
            call(f"{self.leader().admin_url}/api/rollouts", decision)
        self.pool.launched_version = version
        self.end_rollout()
        return version

    def roll_out_bad_version(self) -> str:
        """Rolls out a version that has to be halted before it replaces any worker."""
        kind = self.rng.choice(BAD_VERSIONS)
        version = f"{kind}-{next(self.version_numbers)}"
        if kind == "refusing":
            self.traffic.excuses.refusing_endpoints.add("launched")
        good_engines = self.launched_versions()
        self.reload(version, spare_room=1)

        def not_halted() -> Iterator[str]:
            running = self.launched_versions()
            if not good_engines.keys() <= running.keys():
                raise Violation(f"{version} has replaced a good worker")
            if self.rollout_state() != "halted" or version in running.values():
                yield f"{version} is not halted and gone"

        require_eventually(not_halted)
        self.end_rollout()
        return version

    def end_rollout(self) -> None:
        self.reload(self.pool.launched_version)

        def not_ended() -> Iterator[str]:
            if state := self.rollout_state():
                yield f"the rollout is still {state}"

        require_eventually(not_ended)

    def reload(self, version: str, spare_room: int = 0) -> None:
        self.traffic.uses_rollout_keys = True
        self.pool.write_config(version, spare_room)
        for gateway in self.pool.gateways.values():
            send_signal(gateway.process.pid, signal.SIGHUP)

    def leader(self) -> Gateway:
        """Returns the gateway that launches workers."""

        def find() -> list[Gateway]:
            return [
                gateway
                for gateway in self.pool.gateways.values()
                if gateway.status()["gateway"]["role"] in ("alone", "leader")
            ]

        return eventually(find)[0]

    def rollout_state(self) -> str | None:
        """Returns the state of the launched group's rollout, or None if it has none."""
        for endpoint in self.leader().status()["endpoints"]:
            for group in (endpoint["scaling"] or {"groups": []})["groups"]:
                if group["rollout"]:
                    return str(group["rollout"]["state"])
        return None

    def require_enough_workers(self) -> None:
        workers = [worker for worker in self.leader().workers() if worker["launch"]]
        states = [worker["state"] for worker in workers]
        if states.count("ready") < WORKER_COUNTS["launched"]:
            raise Violation(f"the rollout has left too few workers: {states}")

    def launched_versions(self) -> dict[int, str]:
        """Returns the version of each launched engine, by its process id."""
        return {
            process.pid: process.arguments[-1]
            for process in self.pool.testbed.running()
            # This is where `Pool.engine_command` puts the kind of engine.
            if process.arguments[3:4] == ["launched"]
        }
