"""The invariants that have to hold after each fault.

A check is a generator that yields a sentence for each problem that it still finds.

A nonce is the unique word that identifies a request in the engines' record. A launch is
a worker that a gateway has started itself.
"""

import contextlib
import re
from collections.abc import Callable, Iterable, Iterator

from books import Books
from engine_record import EngineRecord
from harness.client import call
from harness.wait import comes_true
from pool import WORKER_COUNTS, Pool, has_ended
from replies import Verdict
from traffic import Traffic

# This is long because usher doubles its pause before it tries or starts a worker again
# when one fault follows another.
RECOVERY_SECONDS = 120
# A sidecar gives a lost gateway's requests to another after 10 s, and holds that
# gateway's own billing back for 5 s more if it returns.
BILLING_SECONDS = 25
MAX_PROBLEMS_SHOWN = 20
# usher's own requests, such as its trials, start with other words.
CLIENTS_NONCE = re.compile(r"n\d+")

Check = Callable[[], Iterable[str]]


class Violation(Exception):
    """An invariant does not hold."""


def problems_of(check: Check) -> list[str]:
    """Runs a check. A call that fails counts as a problem."""
    try:
        return list(check())
    except OSError as error:
        return [repr(error)]


def require(check: Check) -> None:
    """Raises Violation if the check finds a problem."""
    if problems := problems_of(check):
        raise Violation("\n".join(problems[:MAX_PROBLEMS_SHOWN]))


def require_eventually(
    check: Check, timeout: float = RECOVERY_SECONDS, interval: float = 0.1
) -> None:
    """Raises Violation if the check still finds a problem after `timeout` seconds."""
    if not comes_true(lambda: not problems_of(check), timeout, interval):
        require(check)


class Checks:
    def __init__(self, pool: Pool, traffic: Traffic) -> None:
        self.pool = pool
        self.traffic = traffic
        self.record = EngineRecord(pool.engine_record)
        self.books = Books(pool, traffic, self.record)

    def require_recovery(self) -> None:
        """Waits until every worker is ready at every gateway, and serves again.

        It also gives `traffic` the launched sidecars' current addresses.
        """
        require_eventually(self.not_ready)
        self.traffic.launched_sidecars = [
            f"127.0.0.1:{sidecar.port}"
            for sidecar in self.pool.components("launched-sidecar")
        ]
        serving_engines: set[str] = set()
        require_eventually(lambda: self.not_serving(serving_engines))

    def require_clean_rest(self) -> None:
        """Checks, once traffic has stopped, that nothing went wrong or is left over."""
        require(self.safety_violations)
        require_eventually(self.open_work, timeout=30)
        require_eventually(self.orphans, timeout=20)
        # Requests that a fault held up have reached the engines' record by now.
        require(self.safety_violations)
        require_eventually(self.not_ready)

    def require_true_books(self, tests_itself: bool = False) -> None:
        """Checks the usage, once the pool is at rest, and starts the next round's."""
        self.books.add_round()
        require_eventually(self.books.errors, BILLING_SECONDS, interval=0.5)
        if tests_itself:
            require(self.books.unnoticed_errors)
        self.books.close_round()

    def not_ready(self) -> Iterator[str]:
        """Finds unready gateways and workers. A server that has exited raises."""
        for name, server in self.pool.servers.items():
            if has_ended(server):
                code = server.process.returncode
                raise Violation(f"{name} has ended by itself, with status {code}")
        statuses = self.pool.statuses()
        roles = [status["gateway"]["role"] for status in statuses.values()]
        if sorted(roles) not in (["alone"], ["follower", "leader"]):
            yield f"the gateways' roles are {roles}"
        for name, status in statuses.items():
            gateway = status["gateway"]
            if gateway["store_error"] or len(gateway["peers"]) != len(statuses) - 1:
                yield f"{name} has not recovered: {gateway}"
            for endpoint in status["endpoints"]:
                workers = endpoint["workers"]
                states = [worker["state"] for worker in workers]
                if states != ["ready"] * WORKER_COUNTS[endpoint["name"]]:
                    details = [
                        (worker["id"], worker["state"], worker["reason"])
                        for worker in workers
                    ]
                    yield f"{endpoint['name']} has not recovered at {name}: {details}"

    def not_serving(self, serving_engines: set[str]) -> Iterator[str]:
        """Sends a burst, and adds the engines that answer it to `serving_engines`."""
        verdicts = self.traffic.fill_every_slot()
        for nonce, verdict in verdicts.items():
            if verdict == Verdict.WHOLE:
                serving_engines.add(self.record.engines_of(nonce)[-1])
            else:
                yield f"the pool has not recovered: request {nonce} was {verdict.value}"
        if len(serving_engines) < sum(WORKER_COUNTS.values()):
            yield f"the pool has not recovered: only {sorted(serving_engines)} serve"

    def count_repeated_requests(self) -> int:
        """Counts the clients' requests that were resumed, or run again."""
        nonces = filter(CLIENTS_NONCE.fullmatch, self.record.runs)
        return sum(len(self.record.runs[nonce]) > 1 for nonce in nonces)

    def safety_violations(self) -> Iterator[str]:
        """Finds what must never happen: a reused ticket, a bad answer or a panic."""
        self.record.read()
        # Only the proxy may try a request again.
        for nonce in sorted(self.traffic.ticketed_nonces):
            if len(self.record.runs[nonce]) > 1:
                yield f"one ticket ran {nonce} on {self.record.engines_of(nonce)}"
        yield from self.traffic.violations
        folder = self.pool.folder
        for log in [*folder.glob("*.log"), *folder.glob("*.logs/*")]:
            # The gateway removes the log of a launched worker that has stopped.
            with contextlib.suppress(FileNotFoundError):
                if b"panicked at" in log.read_bytes():
                    yield f"{log} tells of a panic"

    def open_work(self) -> Iterator[str]:
        """Finds queued or open requests, at the gateways and at the engines."""
        # The ledger is a gateway's count of a worker's open and reserved requests.
        ledger_fields = ["in_flight", "reserved", "open_cost"]
        for name, status in self.pool.statuses().items():
            for endpoint in status["endpoints"]:
                if depth := endpoint["queue_depth"]:
                    yield f"{name} still queues {depth} for {endpoint['name']}"
                for worker in endpoint["workers"]:
                    ledger = {field: worker[field] for field in ledger_fields}
                    if any(ledger.values()):
                        yield f"{name} has open work for {worker['id']}: {ledger}"
        for engine in self.pool.components("engine"):
            if call(f"http://127.0.0.1:{engine.port}/health")["open"]:
                yield f"{engine.name} still works, for nobody"

    def orphans(self) -> Iterator[str]:
        """Finds the processes that nobody accounts for.

        Those accounted for are the drills' own servers, one sidecar for each launch
        that a gateway knows, and the one engine of any of these. A sidecar runs its
        engine under `usher tether`, which ends the engine if the sidecar dies.
        """
        known_launches = {worker["launch"] for worker in self.pool.workers()}
        running = self.pool.testbed.running()
        sidecar_by_launch = {
            process.launch_id: process.pid
            for process in running
            if process.launch_id and process.launch_id in known_launches
        }
        owners = {server.process.pid for server in self.pool.servers.values()}
        owners.update(sidecar_by_launch.values())
        tether_by_owner = {
            process.parent_pid: process.pid
            for process in running
            if process.arguments[1:2] == ["tether"] and process.parent_pid in owners
        }
        engine_by_tether = {
            process.parent_pid: process.pid
            for process in running
            if process.parent_pid in tether_by_owner.values()
        }
        expected = {*owners, *tether_by_owner.values(), *engine_by_tether.values()}
        for process in running:
            if process.pid not in expected:
                yield f"an orphan: {process}"

    def survivors(self) -> Iterator[str]:
        """Finds the processes that still run after the whole pool has been stopped."""
        for process in self.pool.testbed.running():
            yield f"an orphan, after SIGTERM to all: {process}"
