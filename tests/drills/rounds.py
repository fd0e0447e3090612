"""Runs rounds of the drills on one pool. A round is one fault, and then the checks.

The rounds mostly wait, so several pools run at once, each in a process of its own.
"""

import contextlib
import json
import os
import time
from collections import Counter
from dataclasses import dataclass, field
from pathlib import Path

from checks import Checks, Violation, require, require_eventually
from faults import FAULTS, Faults
from harness.testbed import Testbed
from pool import Pool
from replies import Verdict
from traffic import Traffic

# Traffic flows for this long before each fault, so that the fault hits open requests.
WARM_UP_SECONDS = 0.5
# This many tickets from just before a fault are replayed after the recovery.
REPLAYED_TICKETS = 20


@dataclass
class Job:
    """The work of one pool."""

    # The folder for the pool's logs, which must not exist yet.
    folder: Path
    seed: str
    gateways: int
    # The number of each round, and the name of its fault.
    rounds: list[tuple[int, str]]


@dataclass
class Results:
    # The name of each finished round's fault, and the seconds that the round took.
    durations: list[tuple[str, float]] = field(default_factory=list)
    # The number of replies, by the kind of request and the verdict.
    counts: Counter[tuple[str, Verdict]] = field(default_factory=Counter)
    repeated_requests: int = 0
    # The counts of `Books`.
    books: Counter[str] = field(default_factory=Counter)
    # The violation that has ended the job, if any.
    violation: str = ""


def run_job(job: Job) -> Results:
    job.folder.mkdir()
    results = Results()
    # Only PATH is passed on, since USHER_STATE or a proxy would lead out of this run.
    with Testbed(job.folder, env={"PATH": os.environ["PATH"]}) as testbed:
        pool = Pool(testbed)
        pool.start(job.gateways)
        checks = Checks(pool, Traffic(pool, job.seed))
        faults = Faults(checks, job.seed)
        stage = "the start"
        try:
            checks.require_recovery()
            checks.require_true_books(tests_itself=True)
            for number, name in job.rounds:
                stage = f"round {number} ({name})"
                results.durations.append((name, run_round(faults, number, name)))
            stage = "the end"
            require(checks.books.errors)
            require(checks.books.bad_estimates)
            for server in pool.servers.values():
                server.process.terminate()
            require_eventually(checks.survivors)
            require(checks.safety_violations)
        except Violation as violation:
            with contextlib.suppress(OSError):
                statuses = json.dumps(pool.statuses(), indent=2)
                (job.folder / "status.json").write_text(statuses)
            heading = f"VIOLATION at {stage}; the logs are kept in {job.folder}"
            print(heading, flush=True)
            results.violation = f"{heading}\n{violation}"
        results.books = checks.books.counts
        results.counts = checks.traffic.counts
        results.repeated_requests = checks.count_repeated_requests()
    return results


def run_round(faults: Faults, number: int, name: str) -> float:
    """Runs and prints one round, and returns the seconds that it took."""
    checks = faults.checks
    traffic = faults.traffic
    start = time.monotonic()
    # The time is in UTC, as in usher's logs.
    line = f"{number:3} {time.strftime('%T', time.gmtime())} {name}: "
    try:
        with traffic.flowing():
            time.sleep(WARM_UP_SECONDS)
            spent_before_fault = traffic.spent_tickets.copy()
            line += FAULTS[name](faults)
            checks.require_recovery()
        traffic.replay_each(list(spent_before_fault)[-REPLAYED_TICKETS:])
        checks.require_clean_rest()
        checks.require_true_books()
    finally:
        seconds = time.monotonic() - start
        print(f"{line} ({seconds:.1f} s)", flush=True)
    return seconds
