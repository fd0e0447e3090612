"""What has to hold after each fault. A check yields what is still wrong."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator

from common import call
from processes import census
from replies import Verdict
from rig import WORKERS, Rig, launch_of
from traffic import Traffic

# Pauses before a worker is tried or started again double when faults follow each other.
PATIENCE = 120


class Violation(Exception):
    pass


def eventually(check: Callable[[], Iterable[str]], patience: float = PATIENCE) -> None:
    deadline = time.monotonic() + patience
    while True:
        try:
            wrongs = list(check())
        except OSError as error:
            wrongs = [repr(error)]
        if not wrongs:
            return
        if time.monotonic() >= deadline:
            raise Violation("\n".join(wrongs[:20]))
        time.sleep(0.1)


class Checks:
    def __init__(self, rig: Rig, traffic: Traffic) -> None:
        self.rig, self.traffic, self.record = rig, traffic, rig.record.open()
        self.runs: dict[str, list[str]] = defaultdict(list)
        self.doubled: set[str] = set()

    def recover(self) -> None:
        eventually(self.unready)
        self.traffic.launched_sidecars = [
            f"127.0.0.1:{part.port}" for part in self.rig.parts() if part.name == "launched-sidecar"
        ]
        served: set[str] = set()
        eventually(lambda: self.unserved(served))

    def settle(self) -> None:
        eventually(self.misdeeds, patience=0)
        eventually(self.open_work, patience=30)
        eventually(self.orphans, patience=20)
        # Work that was held up has reached the record by now.
        eventually(self.misdeeds, patience=0)
        eventually(self.unready)

    def unready(self) -> Iterator[str]:
        for service in self.rig.services.values():
            if service.has_ended():
                raise Violation(f"{service.name} has ended by itself, with status {service.process.returncode}")
        statuses = self.rig.statuses()
        roles = [status["gateway"]["role"] for status in statuses.values()]
        if sorted(roles) not in (["alone"], ["follower", "leader"]):
            yield f"the gateways' roles are {roles}"
        for gateway, status in statuses.items():
            if status["gateway"]["store_error"] or len(status["gateway"]["peers"]) != len(statuses) - 1:
                yield f"{gateway} has not recovered: {status['gateway']}"
            for endpoint in status["endpoints"]:
                states = [(worker["id"], worker["state"], worker["reason"]) for worker in endpoint["workers"]]
                if [state for _, state, _ in states] != ["ready"] * WORKERS[endpoint["name"]]:
                    yield f"{endpoint['name']} has not recovered at {gateway}: {states}"

    def unserved(self, served: set[str]) -> Iterator[str]:
        verdicts = self.traffic.probe()
        self.read_record()
        for nonce, verdict in verdicts.items():
            if verdict == Verdict.WHOLE:
                served.add(self.runs[nonce][-1])
            else:
                yield f"the pool has not recovered: request {nonce} was {verdict.value}"
        if len(served) < sum(WORKERS.values()):
            yield f"the pool has not recovered: only {sorted(served)} serve"

    def read_record(self) -> None:
        for nonce, engine in map(str.split, self.record.readlines()):
            self.runs[nonce].append(engine)
            # Only the proxy may try a request again.
            if len(self.runs[nonce]) > 1 and nonce in self.traffic.ticketed:
                self.doubled.add(nonce)

    def misdeeds(self) -> Iterator[str]:
        self.read_record()
        yield from (f"one ticket ran {nonce} on {self.runs[nonce]}" for nonce in sorted(self.doubled))
        yield from self.traffic.violations
        for log in [*self.rig.folder.glob("*.log"), *self.rig.folder.glob("*.logs/*")]:
            with contextlib.suppress(FileNotFoundError):
                if b"panicked at" in log.read_bytes():
                    yield f"{log} tells of a panic"

    def open_work(self) -> Iterator[str]:
        for gateway, status in self.rig.statuses().items():
            for endpoint in status["endpoints"]:
                if endpoint["queue_depth"]:
                    yield f"{gateway} still queues {endpoint['queue_depth']} for {endpoint['name']}"
                for worker in endpoint["workers"]:
                    if any(
                        (ledger := {name: worker[name] for name in ["in_flight", "reserved", "open_cost"]}).values()
                    ):
                        yield f"the ledger of {gateway} is not at zero for {worker['id']}: {ledger}"
        for part in self.rig.parts():
            if part.name.endswith("engine") and call(f"http://127.0.0.1:{part.port}/health")["open"]:
                yield f"{part.name} still works, for nobody"

    def orphans(self) -> Iterator[str]:
        """Each process has to be one of ours, a sidecar that a gateway knows, or the one engine of either."""
        launches = {worker["launch"] for _, worker in self.rig.workers()} - {None}
        found, owners = census(self.rig.folder), {service.process.pid for service in self.rig.services.values()}
        sidecars = {launch_of(process): process.pid for process in found if launch_of(process) in launches}
        owners |= set(sidecars.values())
        tethers = {it.parent: it.pid for it in found if it.words[1:2] == ["tether"] and it.parent in owners}
        engines = {it.parent: it.pid for it in found if it.parent in tethers.values()}
        for process in found:
            if process.pid not in {*owners, *tethers.values(), *engines.values()}:
                yield f"an orphan: {process}"

    def survivors(self) -> Iterator[str]:
        yield from (f"an orphan, after SIGTERM to all: {process}" for process in census(self.rig.folder))
